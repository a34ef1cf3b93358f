"""Approximations of an MDP that are approximate information states, each with its bound and its true loss."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_ais.tabular.bounds.ais_errors import AISErrors, ais_errors
from sb3_ais.tabular.bounds.ipm import IPM, TOTAL_VARIATION
from sb3_ais.tabular.dynamic_programming import Plan, chain_values, rounding_rate, solve_mdp, value_error
from sb3_ais.tabular.models import checks
from sb3_ais.tabular.models.mdp import MDP, POMDP, one_hot
from sb3_ais.tabular.printed_bounds import at_least, at_most


class Interval(NamedTuple):
    """A range that holds a number."""

    low: float
    high: float


@dataclass(frozen=True)
class Approximation[Policy]:
    """
    What planning in a simpler model gives, and what it costs.

    :param model: The simpler model
    :param policy: Its optimal policy
    :param predicted_value: What the simpler model expects that policy to earn
    :param errors: Epsilon and delta
    :param bound: A guarantee: the policy loses no more than this
    :param trivial_bound: No policy loses more than this, so a larger ``bound`` says nothing
    :param loss: The true loss. For an MDP it is at the worst state, and exact but for rounding. For a POMDP it is at
        the start, and as sharp as the solver's bounds.
    """

    model: MDP
    policy: Policy
    predicted_value: float
    errors: AISErrors
    bound: float
    trivial_bound: float
    loss: Interval

    def __repr__(self) -> str:
        highs = {"bound": self.bound, "trivial_bound": self.trivial_bound, **vars(self.errors)}
        rest = ", ".join(f"{name}={at_most(value, 4)}" for name, value in highs.items())
        return f"Approximation(loss={at_least(self.loss.low, 4)} to {at_most(self.loss.high, 4)}, {rest})"


def rounding_loss(simpler: MDP, plan: Plan) -> float:
    """What a bound must add because the plan, epsilon and delta come from floating point."""
    solving = value_error(simpler.transition_rows, simpler.reward, simpler.discount, plan.values)
    measuring = rounding_rate(simpler.n_states) * np.abs(plan.values).max() / (1 - simpler.discount)
    return 2 * float(solving + measuring)


def _true_loss(model: MDP, policy: np.ndarray) -> Interval:
    rows = policy * model.n_states + np.arange(model.n_states)
    chain = model.transition_rows[rows], model.reward.ravel()[rows], model.discount
    best, earned = solve_mdp(model).values, chain_values(*chain)
    error = value_error(model.transition_rows, model.reward, model.discount, best) + value_error(*chain, earned)
    loss = float((best - earned).max())
    return Interval(max(0.0, loss - error), loss + error)


def _plan_in(
    model: MDP,
    simpler: MDP,
    ipm: IPM,
    features: np.ndarray | None = None,
    actions: np.ndarray | None = None,
    kept: np.ndarray | None = None,
) -> Approximation[np.ndarray]:
    if isinstance(model, POMDP):
        raise ValueError("This approximation sees the state, so it takes an MDP, such as `belief_mdp(model).mdp`.")
    if model.discount != simpler.discount:
        raise ValueError(f"The two models must have one discount, not {model.discount} and {simpler.discount}.")
    errors, plan = ais_errors(model, simpler, features, ipm, actions), solve_mdp(simpler)
    policy = plan.policy if features is None else plan.policy[features]
    alpha = errors.alpha(ipm.rho(plan.values), model.discount)
    if alpha == np.inf:
        # The metric is blind to these values. Total variation never is.
        variation = ais_errors(model, simpler, features, TOTAL_VARIATION, actions)
        alpha = variation.alpha(TOTAL_VARIATION.rho(plan.values), model.discount)
    # A model that is exact on the kept actions earns what it predicts, so one alpha is enough.
    policy, bound = (policy, 2 * alpha) if kept is None else (kept[policy], alpha)
    bound += rounding_loss(simpler, plan)
    return Approximation(simpler, policy, plan.value, errors, bound, model.trivial_bound, _true_loss(model, policy))


def model_mismatch(model: MDP, simulator: MDP, ipm: IPM = TOTAL_VARIATION) -> Approximation[np.ndarray]:
    """
    Plan in a simulator and act in the real model. The policy is an action per state.

    :param model: The real model
    :param simulator: A model with the same states, actions and discount
    :param ipm: A metric on the states
    """
    return _plan_in(model, simulator, ipm)


def abstract_features(
    model: MDP, features: ArrayLike, weights: ArrayLike | None = None, ipm: IPM = TOTAL_VARIATION
) -> Approximation[np.ndarray]:
    """
    Plan on a feature of the state. The policy is an action per state, the same for all that share a feature.

    :param model: The model
    :param features: The feature of each state, numbered from 0 without gaps
    :param weights: The weight of each state among those with its feature; by default equal
    :param ipm: A metric on the features
    """
    features = checks.indices(features, (model.n_states,), "features")
    weights = np.ones(model.n_states) if weights is None else np.asarray(weights, dtype=float)
    if weights.shape != features.shape or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"`weights` must be {model.n_states} numbers, none negative.")
    totals = np.bincount(features, weights)
    if not totals.all():
        raise ValueError(f"No state with any weight has feature {totals.argmin()}.")
    members = one_hot(features, len(totals))
    average = (sparse.diags_array(weights / totals[features]) @ members).T
    transition = [average @ moves @ members for moves in model.transition]
    simpler = MDP(
        transition, model.reward @ average.T, model.discount, start=model.start @ members, actions=model.actions
    )
    return _plan_in(model, simpler, ipm, features)


def quantise_actions(model: MDP, nearest: ArrayLike, ipm: IPM = TOTAL_VARIATION) -> Approximation[np.ndarray]:
    """
    Plan with fewer actions. The policy is an action per state, numbered as in ``model``.

    :param model: The model
    :param nearest: For each action, the kept action that stands for it. A kept action stands for itself.
    :param ipm: A metric on the states
    """
    nearest = checks.indices(nearest, (model.n_actions,), "nearest", model.n_actions)
    kept, actions = np.unique(nearest, return_inverse=True)
    if (nearest[kept] != kept).any():
        raise ValueError(f"Action {kept[nearest[kept] != kept][0]} is kept, so `nearest` must map it to itself.")
    simpler = MDP(
        [model.transition[a] for a in kept],
        model.reward[kept],
        model.discount,
        start=model.start,
        states=model.states,
        actions=[model.actions[a] for a in kept],
    )
    return _plan_in(model, simpler, ipm, actions=actions, kept=kept)
