"""Fixtures that run a Generator on the CPU, with a GPU's scheduling, and on a GPU."""

import pytest

from fastlm.generation import engine
from tests.tiny_models import RunAheadQueue, tiny_model


@pytest.fixture(params=["cpu", "run-ahead", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "run-ahead":
        monkeypatch.setattr(engine, "queue_for", RunAheadQueue)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def model(device):
    return tiny_model(eos_token_id=None).to(device)


def tokens_of(completions):
    return [completion.token_ids for completion in completions]


def pool_of(generator):
    return generator._engine.pool
