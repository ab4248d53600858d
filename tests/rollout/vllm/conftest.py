"""These tests run against vLLM itself. The embedded sampler is their reference, as it is tested against the trainer."""

import importlib.util

import pytest

from plait import models, rollout

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*"]


@pytest.fixture(scope="session")
def wide(checkpoint):
    return models.load(checkpoint("wide"))


@pytest.fixture(scope="session")
def embedded(wide):
    return rollout.engine(wide[0], "embedded")
