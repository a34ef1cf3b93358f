import pytest
from gymnasium import spaces

from sb3_ais import AISDQN, AISSAC


@pytest.fixture(params=[(AISSAC, spaces.Box(-2, 5, (2,))), (AISDQN, spaces.Discrete(3, start=-1))], ids=["sac", "dqn"])
def pair(request):
    """An algorithm that learns from replay, and an action space for it."""
    return request.param
