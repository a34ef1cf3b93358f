"""Steps on a block of batches. What does not depend on the weights is prepared for all at once."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_ais.backends.cpu.adam import CompiledAdam
from sb3_ais.backends.cpu.crew import Calls, Job, Task, catch_up
from sb3_ais.backends.cpu.loss import Loss
from sb3_ais.backends.kernels.tables import find_distinct
from sb3_ais.data.sequences import Block, each
from sb3_ais.layout import Arrays
from sb3_ais.networks.ais import AIS
from sb3_ais.networks.heads import AISHeads


class Inputs(dict[Any, Any]):
    """A block as the inputs of a ``Loss``."""

    def __init__(self, block: Block):
        self.whole, self.columns = block.sequences, block.columns()
        self.shape = self.length, self.count = self.whole.rewards.shape
        self.valid = np.ones(self.shape, bool) if self.whole.valid is None else self.whole.valid.numpy() != 0
        self["per step"] = self.shares(self.valid)

    def shares(self, sizes: np.ndarray) -> np.ndarray:
        """Each valid step's share in a batch's mean over things of which the steps have so many."""
        starts, widths = zip(*((some.start, some.stop - some.start) for some in self.columns), strict=True)
        return self.valid / np.add.reduceat(sizes.sum(0), starts).clip(min=1).repeat(widths)

    def _time_major(self, places: np.ndarray) -> np.ndarray:
        return places % self.length * self.count + places // self.length

    def add_observations(self, arrays: Arrays, distinct: bool) -> None:
        """Add those of all steps, or only those that are ``distinct`` within their sequence."""
        if distinct:
            size = math.prod(self.shape)
            arrays = {key: np.ascontiguousarray(array).reshape(size, -1) for key, array in arrays.items()}
            rows = np.concatenate([array.view(np.uint8) for array in arrays.values()], 1)
            places, sources, seen = (
                np.empty(size, np.int64),
                np.empty(self.shape, np.int64),
                np.empty(4 * self.length, np.int64),
            )
            call = find_distinct(np.array([0, self.count]), self.length, rows, seen, places, sources)
            Job([[Task(Calls(call), 0, 1)]], 1).run()
            self["distinct"], self["sources"] = places[: sources.max() + 1], sources
            picked = self._time_major(self["distinct"])
            arrays = {key: array.take(picked, 0) for key, array in arrays.items()}
        self.update({("observation", key): array for key, array in arrays.items()})

    def add_history(self, policy: Any) -> None:
        whole = self.whole
        starts, state = whole.starts.numpy() != 0, None if whole.state is None else whole.state.numpy()
        codes = policy.actions.encode(whole.actions.flatten(0, 1)).numpy().reshape(*self.shape, -1)
        previous = np.empty_like(codes)
        previous[0], previous[1:] = 0 if state is None else state[:, -codes.shape[2] :], codes[:-1]
        previous[starts] = 0
        self.update(state=0.0 if state is None else state[None], starts=starts, codes=codes, previous=previous)

    def add_outcomes(self, heads: AISHeads) -> None:
        rewards = heads.reward_standardiser(self.whole.reward_targets[..., None])
        self.update(rewards=rewards.numpy(), terminated=self.whole.terminated.numpy())

    def add_transitions(self, ais: AIS, sample: Callable[[int], Any]) -> None:
        whole, chosen = self.whole, np.zeros(self.shape, bool)
        for some in self.columns:
            times, columns = self.valid[:, some].nonzero()
            steps = ... if (drawn := sample(len(times))) is None else drawn
            chosen[times[steps], some.start + columns[steps]] = True
        if whole.followed is not None:
            chosen &= whole.followed.numpy() != 0
        self["sample"] = np.flatnonzero(chosen.T)
        picked = self._time_major(self["sample"])
        self["per transition"] = self.shares(chosen).take(picked)[:, None]
        following = ais.changes.after(whole)
        for law in ais.heads.laws if len(picked) else ():
            outcomes = law.leaf.of(following).flatten(0, 1).index_select(0, th.from_numpy(picked))
            self[law] = law.targets(outcomes).numpy()


def _prepare(loss: Loss, learner: Any, weights: dict[str, float], block: Block, arrays: Arrays) -> Inputs:
    policy, objective, tape, inputs = learner.policy, learner.objective, loss.tape, Inputs(block)
    inputs.add_observations(arrays, "sources" in tape.inputs)
    inputs.add_history(policy)
    if objective:
        loss.twin.feed(objective, inputs)
    if "ais_reward_loss" in weights:
        inputs.add_outcomes(policy.ais.heads)
    if "ais_transition_loss" in weights:
        inputs.add_transitions(policy.ais, learner.sample)
    for part in loss.parts:
        part.weight[0] = weights.get(part.name, 0.0) * part.factor
    return inputs


def _logs(loss: Loss, objective: Any, weights: dict[str, float]) -> dict[str, float]:
    logs = dict.fromkeys(weights, 0.0)
    for part in loss.parts:
        logs[part.name] = logs.get(part.name, 0.0) + part.mean.item() * part.factor
    logs["loss"] = sum([weight * logs[name] for name, weight in weights.items()])
    return loss.twin.logs(objective, logs) if objective else logs


def steps(loss: Loss, learner: Any, weights: dict[str, float], descent: Any, block: Block) -> Iterator[Any]:
    """See the reference's ``Steps``."""
    policy, tape, encoders = learner.policy, loss.tape, loss.networks.in_torch
    shape = block.sequences.rewards.shape
    observations = each(lambda part: part.unflatten(0, shape), policy.ais.read_batch(block.sequences))
    arrays = policy.ais.changes.layout.split(each(th.Tensor.numpy, observations))
    inputs = _prepare(loss, learner, weights, block, arrays)
    inputs |= {encoder: np.empty((*inputs.shape, tape.inputs[encoder].width), np.float32) for encoder in encoders}
    slopes = {encoder: np.empty_like(inputs[encoder]) for encoder in encoders if encoder in tape.outputs}
    grads = dict.fromkeys(part for group in policy.optimizer.param_groups for part in group["params"]) | tape.grads
    # Helpers move the weights while this thread loads the next batch.
    step = partial(descent.step, linger=True) if type(descent) is CompiledAdam and not encoders else descent.step
    try:
        for some in inputs.columns:
            seen = each(lambda part: part[:, some].flatten(0, 1), observations) if encoders else None  # noqa: B023
            features = {encoder: encoder(seen) for encoder in encoders}
            for encoder, part in features.items():
                inputs[encoder][:, some] = part.detach().numpy().reshape(inputs.length, some.stop - some.start, -1)
            for parameter, grad in grads.items():
                if parameter.grad is not grad:
                    parameter.grad = grad
            tape.run(inputs.length, some, inputs, slopes, repack=True)
            loss.networks.require_in_space(arrays)
            for encoder, slope in slopes.items():
                if features[encoder].requires_grad:
                    features[encoder].backward(th.from_numpy(slope[:, some]).reshape(features[encoder].shape))
            yield _logs(loss, learner.objective, weights)
            step()
    finally:
        catch_up()
