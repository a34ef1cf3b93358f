import os

# Tests run side by side, one per core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest


@pytest.fixture(params=["AISPPO", "AISActorCritic"])
def algo(request):
    import sb3_ais

    return getattr(sb3_ais, request.param)


@pytest.fixture
def exact(monkeypatch):
    """Keep the factors of gradients in float32, on a CPU where they would be rounded."""
    from sb3_ais.backends.kernels import product

    monkeypatch.setattr(product, "FAST_BFLOAT16", False)


@pytest.fixture
def seeded():
    import torch as th

    from tests.toys import SEED

    th.manual_seed(SEED)
