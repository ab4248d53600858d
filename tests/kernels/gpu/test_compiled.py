"""The kernels as the compiler uses them: traced whole, with symbolic token counts, and replayed in CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from plait import ops
from plait.kernels.gpu import KERNELS
from plait.ops import fused
from tests.kernels.reference import assert_same_bits, differentiate, randn

KERNEL = {kernel.op: kernel.call for kernel in KERNELS}
WIDTH, SIZE, WORDS = 20, 24, 150


def project(x, norm, weight, bias):
    qkv = KERNEL[ops.linear](KERNEL[ops.rms_norm](x, norm, 1e-6), weight, bias, 2)
    return qkv.view(-1, 4, SIZE).split([2, 1, 1], 1)


def train(x, norm, weight, bias, head_norm, head, cos, sin, temperature, segments, prefixes, targets):
    q, k, v = project(x, norm, weight, bias)
    mixed = KERNEL[fused.rope_attention](q, k, v, head_norm, None, 1e-6, cos, sin, segments, prefixes)
    return KERNEL[fused.head_logprobs](mixed.flatten(1), head, temperature, targets)


def prefill(x, norm, weight, bias, head_norm, head, cos, sin, temperature, segments, pages, slots, cache, uniform):
    q, k, v = project(x, norm, weight, bias)
    keys = ops.store(cache, slots, KERNEL[fused.norm_rope](k, None, 1e-6, cos, sin))
    values = ops.store(cache, slots, v)
    mixed = KERNEL[fused.paged_rope_attention](q, keys, values, head_norm, 1e-6, cos, sin, segments, pages)
    return KERNEL[fused.head_sample](mixed.flatten(1), head, temperature, uniform)


def inputs(tokens, dtype):
    """For one sequence: what both functions take, what `train` takes next, and what `prefill` takes next."""
    shapes = [(tokens, WIDTH), (WIDTH,), (4 * SIZE, WIDTH), (4 * SIZE,), (SIZE,), (WORDS, 2 * SIZE)]
    angles = ops.rotary(torch.arange(tokens), torch.rand(SIZE // 2).tolist(), 1.0)
    both = [*(randn(*shape, dtype=dtype, scale=0.5) for shape in shapes), *angles, torch.full((tokens, 1), 0.7)]
    both.append(torch.tensor([[0, tokens, 0]], dtype=torch.int32))
    packed = [torch.zeros(1, dtype=torch.int32), torch.randint(WORDS, (tokens, 1))]
    cache, uniform = torch.full((2, 16, 1, SIZE), torch.nan, dtype=dtype), torch.rand(tokens, dtype=torch.float64)
    return both, packed, [torch.tensor([[0, 1]], dtype=torch.int32), torch.arange(tokens), cache, uniform]


def compile_once(function):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, fullgraph=True, backend=counter), counter


def symbolic(args, tokens):
    for x in args:
        if len(x) == tokens:
            torch._dynamo.mark_dynamic(x, 0)
    return args


@pytest.mark.parametrize(
    ("dtype", "used", "frozen"),
    [
        (torch.float32, (0, 1), True),
        (torch.float16, (0,), False),
        pytest.param(torch.bfloat16, (0, 1), False, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_one_graph_gives_the_eager_values_and_gradients(dtype, used, frozen):
    compiled, counter = compile_once(train)
    for tokens in (7, 19):
        both, packed, _ = inputs(tokens, dtype)
        both[5].requires_grad_(not frozen)
        args = symbolic([*both, *packed], tokens)
        for a, b in zip(
            differentiate(compiled, args, dtype, used), differentiate(train, args, dtype, used), strict=True
        ):
            assert torch.equal(a, b)
    assert counter.frame_count == 1


@torch.no_grad()
def test_the_compiled_sampler_reports_the_trainers_bits(dtype):
    compiled, counter = compile_once(prefill)
    for tokens in (7, 19):
        both, (prefixes, _), paged = inputs(tokens, dtype)
        drawn, sampled = compiled(*symbolic([*both, *paged], tokens))
        assert_same_bits(sampled, train(*both, prefixes, drawn[:, None])[0])
    assert counter.frame_count == 1


@pytest.mark.gpu
@torch.no_grad()
def test_the_sampler_replays_in_a_cuda_graph():
    both, _, paged = inputs(7, torch.bfloat16)
    prefill(*both, *paged)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        _, replayed = prefill(*both, *paged)
    both[0].normal_()
    graph.replay()
    assert_same_bits(replayed, prefill(*both, *paged)[1])


def test_kernels_are_named_after_their_ops():
    assert [kernel.name for kernel in KERNELS] == [f"triton_{kernel.op.__name__.split('.')[0]}" for kernel in KERNELS]


@pytest.mark.parametrize(
    ("size", "q_dtype", "k_dtype", "reason"),
    [
        (256, torch.bfloat16, torch.bfloat16, None),
        (256, torch.float32, torch.float32, "a head of 256 in torch.float32 does not fit in shared memory"),
        (80, torch.float32, torch.float16, "its operands differ in dtype"),
    ],
)
def test_attention_says_why_it_refuses(size, q_dtype, k_dtype, reason):
    (kernel,) = (kernel for kernel in KERNELS if kernel.op is fused.rope_attention)
    q, k = torch.empty(5, 7, size, dtype=q_dtype), torch.empty(5, 1, size, dtype=k_dtype)
    assert kernel.refuses(q, k, k) == reason
