"""All that a rank keeps on its device. Every rank makes the same calls of it, in the same order."""

from collections.abc import Hashable, Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plait import heap, lora, models, rl, rollout, tree
from plait.errors import PlaitError
from plait.run import checkpoints, engines, layouts
from plait.run.recipe import recipe
from plait.run.settings import OVERLAP, EvalSettings, Settings
from plait.sharding import world

OUT_OF_MEMORY = "ran out of memory in the update"


class Trainer:
    """Until `prepare` it only samples. `applied` counts the steps that its state has taken, and is None without one."""

    def __init__(self, settings: EvalSettings, model: models.Model) -> None:
        self.settings, self.model = settings, model
        self.mesh, sampler = layouts.meshes(settings)
        self.overlap = OVERLAP[settings.overlap]
        self.engine = engines.engine(
            settings, model, settings.engine, timeout=settings.engine_timeout, mesh=sampler, overlap=self.overlap
        )
        self.applied: int | None = None
        self._saving: checkpoints.Saving | None = None
        self.state: Any = None
        self.reference: Any = None  # the base model, for a KL penalty or under adapters
        self.update: Any = None

    def load(self) -> None:
        """Take the base model's weights, to sample from."""
        self.applied = self.state = self.reference = None  # first, so that two never exist together

        def read() -> None:
            self.state = rl.State(models.load_params(self.settings.model, self.model.config, mesh=self.mesh), ())

        self.mesh.everyone.together(read)

    def prepare(self, prompt: Sequence[int] = ()) -> None:
        """Stand before the first step. With a `prompt`, also check that the engine agrees with the model."""
        settings, model = self.settings, self.model
        assert isinstance(settings, Settings)
        optimizer, update = recipe(settings, model)
        if shape := settings.lora:
            self.applied = self.state = self.reference = None

            def read() -> None:
                self.reference = lora.load_base(settings.model, model, shape, mesh=self.mesh)

            self.mesh.everyone.together(read)
            self.state = rl.State(lora.init(model, shape, settings.seed, mesh=self.mesh), ())
        else:
            self.load()
            self.reference = model.cast(self.state.params) if settings.beta else None
        if prompt:  # this compiles on one core, while another gets the masters' and the moments' memory ready
            with heap.paging_in(self, 3 * sum(x.nbytes for x in tree.tensors(self.state) if x.is_cpu)):
                engines.check_agreement(self.engine, model, self.params, prompt, settings.max_new_tokens)
        self.state, self.applied = rl.State.create(self.state.params, optimizer), 0
        self.update = self.update or update

    @property
    def params(self) -> models.Params[Tensor]:
        """The weights to sample from. Adapters are merged anew each time, by all ranks together."""
        if not self._adapted:
            return self.state.params
        heap.trim()
        return lora.merge(self.model, self.reference, self.state.params)

    @property
    def _adapted(self) -> bool:
        return isinstance(self.state.params, lora.Adapters)

    def begin_rollout(self) -> None:
        self.engine.load(self.params)

    def poll(self, requests: list[rollout.Request]) -> dict[Hashable, rollout.Completion]:
        for request in requests:
            self.engine.submit(request)
        return self.engine.poll()

    def end_rollout(self) -> None:
        self.engine.release()
        if self.state and self._adapted:  # the merged weights' memory
            heap.trim()

    def apply(self, batch: Any) -> dict[str, Any]:
        """One update. If it fails, the state is as it was."""
        assert self._saving is None
        scalars: dict[str, Tensor] | None = None
        try:
            self.state, scalars = self.update(self.state, batch, self.reference)
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(
                error
            ):
                raise
        if scalars is None:  # out here, the traceback has let go of the activations
            if self.mesh.size > 1:
                world.current().fail(f"rank {self.mesh.rank} {OUT_OF_MEMORY}")
            raise PlaitError(f"The device {OUT_OF_MEMORY}.")
        return {name: scalar.item() for name, scalar in scalars.items()}

    def start_saving(self, folder: Path) -> None:
        assert self.applied is not None
        self._saving = checkpoints.Saving(self.state, self.applied, folder, self.mesh.everyone)

    def finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        assert saving is not None
        saving.finish()

    def drop_saving(self) -> None:
        """Let the writer end, and forget it. It needs no other rank."""
        saving, self._saving = self._saving, None
        wait([saving.written] if saving else [])

    def restore(self, step: int, folder: Path) -> None:
        self.applied = None
        checkpoints.restore(self.state, folder, self.mesh.everyone)
        self.applied = step

    def export(self, folder: Path) -> None:
        if self._adapted:
            lora.save(self.model, self.state.params, folder, self.settings.model)
        else:
            models.save(self.model, self.state.params, folder)

    def close(self) -> None:
        self.drop_saving()
        self.engine.close()
