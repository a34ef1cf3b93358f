"""Measure an agent's epsilon and delta: its heads against the exact predictions of the belief."""

from dataclasses import dataclass

import numpy as np

from sb3_ais.analysis.certificate.walk import Walker
from sb3_ais.tabular import AISErrors
from sb3_ais.tabular.information.belief import Belief
from sb3_ais.tabular.models.mdp import one_hot

#: The heads are checked on this many episodes, for at most this many steps, and until the discount falls to this.
EPISODES, STEPS, TAIL = 64, 300, 1e-6


@dataclass(frozen=True)
class Errors:
    """
    The errors of the two heads. That of a head which was not trained is None.

    :param epsilon: In the expected reward, in the env's units
    :param delta: In the law of the next observation, in total variation (L1)
    """

    epsilon: float | None
    delta: float | None


@dataclass(frozen=True)
class HeadErrors:
    """
    How far the agent's heads are from the truth on the histories that were sampled.

    :param worst: The largest errors over those histories and all actions. The true epsilon and delta are no smaller.
    :param typical: The discounted mean over the actions that the agent takes
    :param loss_bound: 2 alpha from ``worst``, if both heads were trained. It bounds no loss, since ``worst`` may
        understate the errors.
    """

    worst: Errors
    typical: Errors
    loss_bound: float | None


def measure_heads(walker: Walker) -> HeadErrors | None:
    """Check the heads of ``walker.agent`` on some episodes. If it has no trained head, return None."""
    agent, model = walker.agent, walker.model
    if not any(agent.predicts):
        return None
    laws = model.per_action(model.next_observation_rows @ one_hot(agent.plain_obs, agent.n_plain_obs))
    histories = walker.begin(walker.rng.choice(len(walker.starts.obs), EPISODES, p=walker.starts.probability))
    worst, total, weights, extremes = np.zeros(2), np.zeros(2), 0.0, []
    for weight in model.discount ** np.arange(STEPS):
        if weight < TAIL or not histories.beliefs:
            break
        rows = Belief.table(histories.beliefs, model.n_states)
        decision, _, _, histories = walker.step(histories)
        reward, law = agent.predict(decision.z)
        true_law = np.stack([(rows @ of_action).toarray() for of_action in laws], axis=1)
        errors = np.array([np.abs(reward - rows @ model.reward.T), np.abs(law - true_law).sum(axis=2)])
        worst = np.maximum(worst, errors.max(axis=(1, 2)))
        total += weight * (errors * decision.probs).sum(axis=(1, 2))
        weights += weight * len(reward)
        extremes += [float(reward.min()), float(reward.max())]
    rho = (max(extremes) - min(extremes)) / (2 * (1 - model.discount))
    bound = AISErrors(*worst.tolist()).loss_bound(rho, model.discount) if all(agent.predicts) else None
    largest, typical = np.where(agent.predicts, [worst, total / weights], np.array(None))
    return HeadErrors(Errors(*largest), Errors(*typical), bound)
