"""Doing what the logs did."""

from dataclasses import dataclass
from typing import Any

from sb3_ais.objectives import Term


@dataclass(frozen=True)
class Cloning:
    """
    The log score of the logged actions, and the critic's error from the extra ``returns``, in its own units.

    :param policy: The policy of an on-policy algorithm
    :param vf_coef: The weight of that error
    """

    policy: Any
    vf_coef: float

    def weights(self) -> dict[str, float]:
        return {"cloning_loss": 1.0, "value_loss": self.vf_coef}

    def __call__(self, summary: Any, batch: Any) -> dict[str, Term]:
        policy = self.policy
        score = policy.score(summary.z, batch.steps(batch.actions), batch.steps(batch.action_masks))
        errors = policy.appraise(summary.critic)[0] / policy.value_scale - batch.steps(batch.extras["returns"])
        return {
            "cloning_loss": Term(1.0, -score.log_prob.mean()),
            "value_loss": Term(self.vf_coef, errors.square().mean()),
        }
