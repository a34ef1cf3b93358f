"""The model faced by an agent that also sees its rewards."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from sb3_ais.tabular.models import checks
from sb3_ais.tabular.models.mdp import POMDP, entry_rows


class Revealed(NamedTuple):
    """
    A model whose observation is a pair: the original observation and the reward just paid, which is 0 at reset.

    :param model: The model
    :param obs: The original observation in each pair
    :param reward: The reward in each pair
    """

    model: POMDP
    obs: np.ndarray
    reward: np.ndarray


def reveal_rewards(model: POMDP) -> Revealed:
    """
    Show the agent its rewards. They can tell it about the state, so the optimum can only rise.

    An observation depends on the state after the action alone, so each new state also holds the reward that led to it.
    """
    size, width = model.n_states, model.n_observations
    rows, probability, outcome = model.paid_outcomes()
    levels, level = np.unique(np.append(model.payoffs, 0.0), return_inverse=True)
    # If the reward depends on the observation, the two are drawn together and the state holds both (`width` if not).
    drawn = outcome[1] if model.pays_by_observation else width
    first = np.flatnonzero(model.start)
    keys = np.append(
        (level[:-1] * (width + 1) + drawn) * size + outcome[0], (level[-1] * (width + 1) + width) * size + first
    )
    keys, number = np.unique(keys, return_inverse=True)
    checks.check_counts(len(keys), model.n_actions)
    rest, state = np.divmod(keys, size)
    paid, drawn = np.divmod(rest, width + 1)

    origin = (np.arange(model.n_actions)[:, None] * size + state).ravel()
    moves = sparse.csr_array((probability, (rows, number[: len(rows)])), shape=(model.reward.size, len(keys)))
    checks.check_size(np.diff(moves.indptr)[origin].sum(), checks.MAX_ENTRIES, "transitions that show their reward")

    # The rows of every action, then those of the reset.
    choices = sparse.vstack([model.observation_rows, model.start_observation, sparse.eye_array(width)], format="csr")
    own = np.append(origin, model.reward.size + state).reshape(-1, len(keys))
    sights = choices[np.where(drawn < width, model.reward.size + size + drawn, own).ravel()]
    pair = paid[entry_rows(sights) % len(keys)] * width + sights.indices
    pairs, columns = np.unique(pair, return_inverse=True)
    sights = sparse.csr_array((sights.data, columns, sights.indptr), shape=(sights.shape[0], len(pairs)))
    obs, reward = pairs % width, levels[pairs // width]
    revealed = POMDP(
        moves[origin],
        sights[: len(origin)],
        model.reward[:, state],
        model.discount,
        start=np.bincount(number[len(rows) :], model.start[first], len(keys)),
        start_observation=sights[len(origin) :],
        terminal=np.flatnonzero(model.is_terminal[state]),
        states=[f"{model.states[s]}, paid {levels[k]:g}" for s, k in zip(state, paid, strict=True)],
        actions=model.actions,
        observations=[f"{model.observations[y]}, {r:g}" for y, r in zip(obs, reward, strict=True)],
    )
    return Revealed(revealed, obs, reward)
