"""Every private PyTorch API that plait uses, so that a new PyTorch has one file to break.

The compiler's modules take seconds to import, so each is imported where it is used.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import SymInt, Tensor, fx
from torch._functorch.autograd_function import custom_function_call
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

SET_GRAD_ENABLED = torch._C._set_grad_enabled
unobserved = torch._C.DisableTorchFunction  # reading a size within it passes through no mode
transforms_active = torch._C._are_functorch_transforms_active
autocast_active = torch._C._is_any_autocast_enabled


# PyTorch 2.14 has renamed it, and warns of the old name.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def process_group(store: dist.Store, rank: int, size: int, device: torch.device) -> dist.ProcessGroup:
    """A group for `device` that needs no default group, and only its own members. The caller limits its waits."""
    group, kinds, never = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType, timedelta(days=365)
    backend: Any
    if device.type == "cpu":
        kind, backend = kinds.GLOO, dist.ProcessGroupGloo(store, rank, size, never)
    else:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(minutes=30)  # the host does not wait, so NCCL's watchdog has to
        kind, backend = kinds.NCCL, dist.ProcessGroupNCCL(store, rank, size, options)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    return group


def in_custom_function() -> bool:
    """The `forward` of a `torch.autograd.Function` runs with both modes of autograd off."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_custom_function_call(func: Callable[..., Any]) -> bool:
    """Under a `torch.func` transform, a `torch.autograd.Function` is the first argument of this operator."""
    return func is custom_function_call


class Symbols:
    """Fake tensors whose sizes may be symbols, and the conditions on those symbols that a trace has relied on."""

    def __init__(self) -> None:
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.env = ShapeEnv(duck_shape=False)
        self.fake_mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True, static_shapes=True)
        self.sizes: list[Any] = []

    def size(self, example: int) -> Any:
        from torch._dynamo.source import LocalSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = LocalSource(f"size{len(self.sizes)}")
        symbol = self.env.create_symbol(example, source, DimDynamic.DYNAMIC)
        self.sizes.append(self.env.create_symintnode(symbol, hint=example, source=source))
        return self.sizes[-1]

    def conditions(self) -> Callable[[Sequence[int]], bool]:
        """Says whether the trace holds for other values of the symbols, given in the order of their making."""
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        code = compile(self.env.produce_guards_expression(self.sizes) or "True", "<shape guards>", "eval")
        return lambda sizes: eval(code, SYMPY_INTERP, {"L": {f"t{i}": size for i, size in enumerate(sizes)}})


def record(f: Callable[..., Any], inputs: Sequence[Tensor], *, whole_ops: bool) -> fx.GraphModule:
    """Trace `f` on fake inputs: above autograd if `whole_ops`, else below it and below the `torch.func` transforms."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(f, pre_dispatch=whole_ops, _allow_non_fake_inputs=True)(*inputs)


class Recording:
    """The trace in progress."""

    def __init__(self) -> None:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        self._tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        self.graph: fx.Graph = self._tracer.graph

    def emit(
        self, target: Callable[..., Any], index: int, lists: Sequence[list[Tensor]], make: Callable[[Any], list[Tensor]]
    ) -> list[Tensor]:
        """Add the node `target(index, *lists)`, whose value is `make(a fresh symbol)`.

        An op could do this too, at ten times the cost for each tensor, and a deep model has thousands.
        """
        from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_slot, track_tensor
        from torch.fx.experimental.symbolic_shapes import constrain_range

        def source(tensor: Tensor) -> fx.Node:
            slot: Any = get_proxy_slot(tensor, self._tracer, None)
            if slot is None:  # the function has closed over it
                with torch.enable_grad():
                    return source(tensor.view_as(tensor))
            return slot.proxy.node

        node = self.graph.call_function(target, (index, *([source(x) for x in tensors] for tensors in lists)))
        env: Any = torch._guards.active_fake_mode().shape_env  # type: ignore[union-attr]
        with unobserved(), disable_proxy_modes_tracing(), env.ignore_fresh_unbacked_symbols():
            constrain_range(symbol := env.create_unbacked_symint(), min=2)
            values = make(symbol)
        with unobserved():
            for i, value in enumerate(values):
                item = self.graph.call_function(operator.getitem, (node, i))
                item.meta["val"] = value
                track_tensor(value, fx.Proxy(item, self._tracer), constant=None, tracer=self._tracer)
        return values

    @contextmanager
    def keeping_sources(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Each of `tensors` stays the value of the node that made it, unless an op in the block writes to it.

        An op may hand back its very argument, as a cast to the same dtype does. Later readers of the argument would
        then read that op's node, though it may stop gradients or lie in another region.
        """
        table = self._tracer.tensor_tracker
        before = [table.get(x) for x in tensors]
        yield
        for x, source in zip(tensors, before, strict=True):
            if x in table and not mutates(table[x].proxy.node):
                del table[x]
                if source is not None:
                    table[x] = source


def on_symbols() -> AbstractContextManager[Any]:
    """Outside a trace, ops take fake tensors of symbolic sizes only within this context."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def data_dependence_errors() -> tuple[type[Exception], ...]:
    from torch._subclasses.fake_tensor import DataDependentOutputException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode, DataDependentOutputException


def expression(size: SymInt) -> Any:
    return size.node.expr


def size_at(size: int | SymInt, symbols: int | None = None) -> int:
    """`size` in the traced call, or where all its symbols have the value `symbols`. It adds no condition on them."""
    if isinstance(size, int):
        return size
    if symbols is None and size.node.hint is not None:
        return int(size.node.hint)
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, symbols or 0)))


def never_negative(value: SymInt) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(value >= 0)


def evaluate(expr: Any, symbols: dict[Any, fx.Proxy]) -> Any:
    """Compute a sympy expression on proxies, which adds its nodes to their graph."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, symbols, expr)


def mark_dynamic(tensor: Tensor, dims: list[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dims)


def inductor(
    options: dict[str, Any], rewrite: Callable[[fx.Graph], None], key: str, frugal: bool
) -> Callable[..., Any]:
    """Inductor as a backend that runs `rewrite` on forward and backward graphs. `key` enters its cache's keys.

    A `frugal` backward pass may compute a matmul's elementwise input again, which saves a third of the activations.
    """
    from torch._functorch import config
    from torch._inductor.codegen.cpp import CppKernel
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Rewrite(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            rewrite(graph)

        def uuid(self) -> str:
            return key

    def backend(module: fx.GraphModule, examples: list[Any]) -> Any:
        with (
            config.patch(ban_recompute_materialized_backward=not frugal, ban_recompute_used_far_apart=not frugal),
            # By this cache, PyTorch 2.11's C++ code skips a rounding to 16 bits even under `emulate_precision_casts`.
            mock.patch.object(CppKernel, "cache_dtype_convert", lambda *_: None),
        ):
            return compile_fx(module, examples, config_patches=options | {"post_grad_custom_post_pass": Rewrite()})

    return backend


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def arguments(node: fx.Node) -> list[Any]:
    """All the arguments of an op's node in the order of its schema, with the defaults filled in."""
    schema = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in schema)]


def onednn_pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32)


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


def onednn_pack_filters(filters: Tensor, groups: int, width: int) -> Tensor:
    """Filters [outputs, inputs, 1, 1] in the layout that oneDNN wants for images of one row of `width` pixels."""
    image = [1, filters.shape[1] * groups, 1, width]
    return torch.ops.mkldnn._reorder_convolution_weight(filters, [0, 0], [1, 1], [1, 1], groups, image)


def onednn_layout(packed: Tensor) -> bytes:
    return torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()


def onednn_convolve(images: Tensor, filters: Tensor, groups: int) -> Tensor:
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return convolve(images, filters, None, [0, 0], [1, 1], [1, 1], groups, "none", [], "")


def flash_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The CPU's fused attention backward, on [batch, heads, tokens, head size], with no scale on the scores."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, out, lse, 0.0, causal, scale=1.0
    )


def fake_mode_of(fake: Tensor) -> Any:
    """The context in which ops on `fake` work out their results' types."""
    return fake.fake_mode  # type: ignore[attr-defined]


def signature_of(op: Any) -> str:
    """An op's schema without its name, such as `(Tensor x, float eps) -> Tensor`."""
    return "".join(str(op._schema).partition("(")[1:])


def parameters_of(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def dynamo_errors() -> type[Exception]:
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def defaults_filled(op: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    return *args, *(argument.default_value for argument in op._schema.arguments[len(args) :])


def without_data() -> Any:
    """A context in which new tensors have a shape, a dtype and a device, but no memory."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def generated_code(compiled: Callable[..., Any], args: Sequence[Any]) -> dict[str, str]:
    """Inductor's `forward` and `backward` code for a first call of `compiled`, which is neither built nor run."""
    from contextlib import suppress
    from types import SimpleNamespace

    from torch._functorch import config
    from torch._inductor import config as inductor_config
    from torch._inductor.graph import GraphLowering

    class Generated(Exception):
        pass

    def stop(*_: Any) -> None:
        raise Generated

    def generate(lowering: GraphLowering) -> Any:
        code["backward" if lowering.is_backward else "forward"] = lowering.codegen()[0].value
        return SimpleNamespace(call=stop, key="", __file__="")

    code: dict[str, str] = {}
    with (
        config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
        inductor_config.patch(fx_graph_cache=False),
        mock.patch.object(GraphLowering, "compile_to_module", generate),
        suppress(Generated),
    ):
        compiled(*args)
    return code


def traced_as(tensor: Tensor) -> fx.Node:
    """The node of the trace in progress whose value is `tensor`."""
    return Recording()._tracer.tensor_tracker[tensor].proxy.node


def is_fake_of(value: Any, symbols: Symbols) -> bool:
    return issubclass(type(value), Tensor) and getattr(value, "fake_mode", None) is symbols.fake_mode


def inlining_compiled_functions() -> Any:
    """A context in which a trace goes through a `torch.compile`d function as through any other."""
    return torch._dynamo.config.patch(error_on_nested_fx_trace=False)
