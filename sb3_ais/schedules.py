"""Schedules for settings that SB3 and the zoo keep constant."""

from stable_baselines3.common.callbacks import BaseCallback


class EntropyDecay(BaseCallback):
    """
    Lower ``ent_coef`` linearly to 0 over training, as the zoo's ``lin_`` does for a learning rate.

    A weight that is large enough to leave a poor policy behind is too large for a sharp one at the end.
    """

    def _on_training_start(self) -> None:
        self._initial = self.model.ent_coef  # type: ignore[attr-defined]

    def _on_rollout_start(self) -> None:
        self.model.ent_coef = self._initial * max(0.0, self.model._current_progress_remaining)  # type: ignore[attr-defined]

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self.model.ent_coef = self._initial  # type: ignore[attr-defined]
