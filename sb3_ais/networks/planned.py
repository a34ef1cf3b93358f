"""The policy that ``plan`` returns."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_ais.networks.policies import AISPolicy, Summary
from sb3_ais.tabular import MDP, POMDP


def nearest(points: th.Tensor, centres: th.Tensor) -> th.Tensor:
    """The index of each point's nearest centre."""
    return th.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)


class PlannedAgent(AISPolicy):
    """
    Follows the solution of a finite model, on real observations. It has ``predict``, ``save`` and ``load``.

    With ``centres`` the model's state is the cell that z is in. With none it is hidden, and the memory is a belief.

    :param arguments: Those of the ``MDP``, or of the ``POMDP``. Its last state is the end of the episode.
    :param vectors: The value of each plan in each other state
    :param choices: The first action of each plan, as the networks hold it
    :param centres: That of each cell
    :param value: The value at the start, by the model
    """

    large_batch = math.inf  # A backend would ask the actor, which is not used
    plan_values: th.Tensor
    plan_choices: th.Tensor
    plan_codes: th.Tensor
    centres: th.Tensor | None
    moves: th.Tensor
    sights: th.Tensor
    first_sights: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        arguments: dict[str, Any],
        vectors: np.ndarray,
        choices: np.ndarray,
        centres: np.ndarray | None,
        value: float,
        **options: Any,
    ):
        super().__init__(observation_space, action_space, lambda _: 0.0, [], **options)
        self._plan = {
            "arguments": arguments,
            "vectors": vectors,
            "choices": choices,
            "centres": centres,
            "value": value,
        }
        self.value = value
        # Their differences are what counts, and those must survive float32.
        tables = {"plan_values": vectors - vectors.max(0), "centres": centres}
        if centres is None:
            model: Any = self.model
            tables["moves"] = np.concatenate([part.toarray()[:-1, :-1] for part in model.transition])
            # With a floor, so that what the logs never showed still leaves a belief
            tables["sights"] = np.concatenate([part.toarray()[:-1].T for part in model.observation]) + 1e-9
            tables["first_sights"] = (model.start_observation.toarray().T * model.start)[:, :-1] + 1e-9
            self.state_sizes = [model.n_states - 1, 0, self.actions.width]
        for name, table in tables.items():
            self.register_buffer(name, None if table is None else th.tensor(table, dtype=th.float32), persistent=False)
        self.register_buffer("plan_choices", th.tensor(choices), persistent=False)
        self.register_buffer("plan_codes", self.actions.encode(self.plan_choices), persistent=False)

    @cached_property
    def model(self) -> MDP:
        """The finite model, pessimism included."""
        arguments: Any = self._plan["arguments"]
        return (POMDP if "observation" in arguments else MDP)(**arguments)

    def step(self, observation: Any, state: th.Tensor) -> tuple[Summary, th.Tensor]:
        if self.centres is not None:
            return super().step(observation, state)
        belief, _, code = state.split(self.state_sizes, 1)
        (leaf,) = self.layout.leaves
        leaf.require_in_space(observation)
        seen = observation.long().view(-1) - leaf.first.item()
        sights = self.sights[code.argmax(1) * len(self.first_sights) + seen]
        joint = ((code[:, :, None] * belief[:, None]).flatten(1) @ self.moves + 1e-9) * sights
        belief = F.normalize(th.where(code.sum(1, keepdim=True) > 0, joint, self.first_sights[seen]), 1, eps=1e-30)
        return Summary(belief, belief), th.cat([belief, code], 1)

    def choose(self, z: th.Tensor, masks: th.Tensor | None = None, *_: Any, **__: Any) -> th.Tensor:
        values = z @ self.plan_values.T if self.centres is None else self.plan_values.T[nearest(z, self.centres)]
        if masks is not None:
            values = values.masked_fill((~masks).float() @ self.plan_codes.T > 0, -th.inf)
        return self.plan_choices[values.argmax(1)]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return (
            {"observation_space": self.observation_space, "action_space": self.action_space}
            | self._plan
            | self.ais.options
        )
