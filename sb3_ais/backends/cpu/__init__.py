"""Acting and learning on Numba kernels, where they do just what the reference would. See there for each function."""

from typing import Any

import numpy as np
import torch as th

from sb3_ais.backends import reference
from sb3_ais.backends.cpu.actor import Answerer, TapeActor, record_step
from sb3_ais.backends.cpu.adam import CompiledAdam
from sb3_ais.backends.cpu.loss import Loss
from sb3_ais.backends.cpu.networks import recorded
from sb3_ais.backends.cpu.objectives import TWINS
from sb3_ais.backends.cpu.steps import steps
from sb3_ais.backends.cpu.tape import capacity_for
from sb3_ais.data.sequences import Block
from sb3_ais.networks.policies import AISPolicy

# Freeing one large block stops glibc from handing each call's temporaries back to the system, to fault them in again
# (see ``M_MMAP_THRESHOLD`` in ``man mallopt``). The block is never touched, so it takes no memory.
np.empty(30 << 20, np.uint8)


def make_actor(policy: AISPolicy, rng: np.random.Generator, generator: th.Generator) -> Any:
    networks = recorded(policy, "step", lambda: record_step(policy), policy.ais.heads)
    return TapeActor(networks, rng) if networks else reference.make_actor(policy, rng, generator)


def make_answerer(policy: AISPolicy) -> Any:
    return recorded(policy, "answer", lambda: Answerer(policy), policy.ais.heads)


def make_steps(learner: Any, descent: Any) -> reference.Steps:
    policy, objective, plain = learner.policy, learner.objective, reference.make_steps(learner, descent)
    if not reference.is_standard(learner):
        return plain
    weights = (objective.weights() if objective else {}) | learner.ais_weights()
    form = objective and TWINS[type(objective)].form(objective)
    key = form, learner.ipm, *((name, bool(weight)) for name, weight in weights.items())
    losses: dict[int, Any] = {}

    def compute(block: Block) -> Any:
        capacity = capacity_for(len(block.sequences.rewards))
        if capacity not in losses or (losses[capacity] and losses[capacity].tape.has_moved()):
            losses[capacity] = recorded(policy, (key, capacity), lambda: Loss(learner, weights, capacity))
        if not (weights and losses[capacity]) or block.sequences.needs_gradient():
            return plain(block)
        return steps(losses[capacity], learner, weights, descent, block)

    return compute


def make_descent(optimizer: th.optim.Optimizer, max_norm: float) -> Any:
    return (CompiledAdam if CompiledAdam.suits(optimizer) else reference.make_descent)(optimizer, max_norm)
