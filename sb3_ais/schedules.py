"""Schedules for settings that SB3 and the zoo keep constant."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback


class EntropyDecay(BaseCallback):
    """
    Lower ``ent_coef`` linearly to 0 over training, as the zoo's ``lin_`` does for a learning rate.

    A weight that is large enough to leave a poor policy behind is too large for a sharp one at the end.
    """

    model: Any

    def _on_training_start(self) -> None:
        # A checkpoint holds the lowered weight, so the model also carries the one that it was lowered from.
        initial, lowered = getattr(self.model, "entropy_decay", (None, None))
        self._initial: Any = initial if self.model.ent_coef == lowered else self.model.ent_coef

    def _on_rollout_start(self) -> None:
        model = self.model
        model.ent_coef = self._initial * max(0.0, 1 - model.num_timesteps / model._total_timesteps)
        model.entropy_decay = self._initial, model.ent_coef

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self.model.ent_coef = self._initial
