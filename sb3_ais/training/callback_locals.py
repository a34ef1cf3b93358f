"""The variables of RecurrentPPO's rollout loop that callbacks read, and that ours does not need."""

from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_ais.data.sequences import as_array


class _State(tuple[th.Tensor]):
    """Our state, which also shows the actor's memory and the critic's as RecurrentPPO's does."""

    pi: tuple[th.Tensor, ...]
    vf: tuple[th.Tensor, ...]


class RolloutLocals(dict[str, Any]):
    """A callback's ``locals``, which works out the missing variables from the present ones when it is asked."""

    DERIVED = ("actions", "values", "log_probs", "obs_tensor", "episode_starts", "lstm_states", "action_masks")

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (name in self.DERIVED and super().__contains__("choices"))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    @th.no_grad()
    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        policy, buffer = self["self"].policy, self["rollout_buffer"]

        def tensor(array: Any) -> Any:
            return None if array is None else th.tensor(as_array(array), device=policy.device)

        if name == "actions":
            return policy.actions.in_env_units(self["choices"])
        if name == "obs_tensor":
            return policy.ais.tensors({key: array.copy() for key, array in self["arrays"].items()})
        if name == "lstm_states":
            state = _State([tensor(self["state"])])
            state.pi = state.vf = policy.ais.generator.memory.parts(state[0][:, : policy.state_sizes[0]])
            if policy.state_sizes[1]:
                state.vf = policy.critic_extractor.memory.parts(state[0].split(policy.state_sizes, 1)[1])
            return state
        if name == "action_masks":
            return self["masks"]
        if name == "episode_starts":
            return tensor(self["dones"] if buffer.full else buffer.episode_starts[self["n_steps"]]).float()
        self["scorer"].catch_up()
        if name == "log_probs":
            return tensor(buffer.log_probs[self["n_steps"]])
        # As in SB3, once the rollout is over these are the values of what follows it.
        return tensor(buffer.bootstraps[-1] if buffer.full else buffer.values[self["n_steps"]])[:, None]


class WithRolloutLocals(CallbackList):
    """
    Hand a callback, and so all its children, a ``RolloutLocals``.

    :param callback: One that knows its model
    """

    def __init__(self, callback: BaseCallback):
        super().__init__([callback])
        self.model = callback.model

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        super().on_training_start(RolloutLocals(locals_), globals_)

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self.callbacks[0].update_locals(locals_)

    def on_step(self) -> bool:
        return self.callbacks[0].on_step()
