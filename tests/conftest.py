import os

# Tests run side by side, one per core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest


@pytest.fixture(params=["AISPPO", "AISActorCritic"])
def algo(request):
    import sb3_ais

    return getattr(sb3_ais, request.param)


@pytest.fixture
def seeded():
    import torch as th

    from tests.toys import SEED

    th.manual_seed(SEED)
