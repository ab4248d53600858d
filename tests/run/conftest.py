import pytest
import torch


@pytest.fixture(scope="module")
def uncompiled():
    """Sharded graphs run without Inductor, here and in the processes that start from here."""
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
