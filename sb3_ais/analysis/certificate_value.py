"""Estimate an agent's value, and its epsilon and delta, by running it against the exact belief."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

from sb3_ais.analysis.certificate_agent import Agent
from sb3_ais.tabular import AISErrors, AlphaPolicy, kernels, tables
from sb3_ais.tabular.belief import Belief, Branches, Filter

#: Episodes run until the discount falls to this; the interval is widened by the most that the rest could add.
TAIL = 1e-6
MAX_STEPS = 200_000
#: The heads are checked on this many episodes, for this many steps.
CHECKED_EPISODES, CHECKED_STEPS = 64, 300
_CACHE_BYTES = 2e8


@dataclass(frozen=True)
class Estimate:
    """A mean over episodes, with a 95% confidence interval."""

    mean: float
    low: float
    high: float
    episodes: int


@dataclass(frozen=True)
class HeadErrors:
    """
    How far the agent's heads are from the truth on the histories that were sampled. Delta is total variation (L1).

    :param worst: The largest errors over those histories and all actions. The true epsilon and delta are no smaller.
    :param typical: The discounted mean over the actions that the agent takes
    :param loss_bound: 2 alpha from ``worst``, for a planner that trusted the heads. It is an estimate, not a guarantee.
    """

    worst: AISErrors
    typical: AISErrors
    loss_bound: float


class _Lookahead:
    """One belief: what each action gains on the baseline, and what can follow."""

    __slots__ = ("advantage", "belief", "children", "cumulative", "first", "next", "obs")

    def __init__(self, belief: Belief, children: Branches, advantage: np.ndarray, n_actions: int):
        self.belief, self.children, self.advantage = belief, children, advantage
        self.first = children.action.searchsorted(np.arange(n_actions + 1)).tolist()
        self.cumulative, self.obs = [0.0, *np.cumsum(children.probability).tolist()], children.obs.tolist()
        self.next: dict[int, Belief] = {}

    def draw(self, action: int, uniform: float) -> tuple[Belief, int] | None:
        """The next belief and observation, or None if the episode ends."""
        first, last = self.first[action], self.first[action + 1]
        child = bisect.bisect_right(self.cumulative, self.cumulative[first] + uniform, first, last + 1) - 1
        if child == last:
            return None
        if child not in self.next:
            self.next[child] = self.children.belief(child)
        return self.next[child], self.obs[child]


class _Baseline:
    """
    A value function ``f`` on beliefs, with the one-step gains on it.

    For any ``f``, a policy's value is ``f(start)`` plus its expected discounted sum of those gains. The nearer that
    ``f`` and the policy are to optimal, the less this sum varies.
    """

    def __init__(self, beliefs: Filter, optimum: AlphaPolicy):
        self.filter, self.model = beliefs, beliefs.model
        # Any subset of the vectors keeps the estimate unbiased, so a model with dense beliefs takes only the newest.
        work = len(beliefs.branch(Belief.from_dense(self.model.start)).mass)
        self._vectors = optimum.vectors[-max(32, 500_000 // max(1, work)) :].T.copy()
        self._labels = np.arange(self._vectors.shape[1])
        self._known: dict[Belief, _Lookahead] = {}
        self._bytes = 0

    def values(self, beliefs: kernels.Table) -> np.ndarray:
        return kernels.best_products(beliefs, self._vectors, self._labels)

    def look(self, belief: Belief) -> _Lookahead:
        known = self._known.get(belief)
        if known is None:
            if self._bytes > _CACHE_BYTES:
                self._known, self._bytes = {}, 0
            children, n_actions = self.filter.branch(belief), self.model.n_actions
            future = np.bincount(children.action, self.values(children.table), n_actions)
            here = self.values((np.array([0, len(belief.mass)]), belief.states, belief.mass))
            advantage = self.filter.reward(belief) + self.model.discount * future - here
            known = self._known[belief] = _Lookahead(belief, children, advantage, n_actions)
            self._bytes += 2000 + 16 * len(children.mass) + 100 * len(children.obs)
        return known


class _HeadCheck:
    """Compares the heads with the exact predictions of the belief."""

    def __init__(self, agent: Agent):
        self.agent, model = agent, agent.model
        plain = model.next_observation_rows @ tables.one_hot(agent.plain_obs, agent.n_plain_obs)
        self._laws = [plain[first : first + model.n_states] for first in range(0, plain.shape[0], model.n_states)]
        self._worst, self._sum, self._weight = np.zeros(2), np.zeros(2), 0.0
        self._lowest, self._highest = np.inf, -np.inf

    def add(self, beliefs: list[Belief], z: np.ndarray, probs: np.ndarray, weight: float) -> None:
        model = self.agent.model
        rows, (reward, law) = Belief.table(beliefs, model.n_states), self.agent.predict(z)
        true_law = np.stack([(rows @ laws).toarray() for laws in self._laws], axis=1)
        errors = np.array([np.abs(reward - rows @ model.reward.T), np.abs(law - true_law).sum(axis=2)])
        self._worst = np.maximum(self._worst, errors.max(axis=(1, 2)))
        self._sum += weight * (errors * probs).sum(axis=(1, 2))
        self._weight += weight * len(beliefs)
        self._lowest, self._highest = min(self._lowest, float(reward.min())), max(self._highest, float(reward.max()))

    def result(self) -> HeadErrors:
        worst, discount = AISErrors(*self._worst.tolist()), self.agent.model.discount
        rho = (self._highest - self._lowest) / (2 * (1 - discount))
        return HeadErrors(worst, AISErrors(*(self._sum / self._weight).tolist()), worst.loss_bound(rho, discount))


def simulated_steps(discount: float) -> int:
    """The length at which episodes are cut."""
    steps = math.ceil(math.log(TAIL) / math.log(discount)) if discount else 1
    if steps > MAX_STEPS:
        raise ValueError(f"A discount of {discount} needs episodes of {steps:,} steps; the limit is {MAX_STEPS:,}.")
    return steps


def estimate_value(
    agent: Agent,
    optimum: AlphaPolicy,
    episodes: int,
    deterministic: bool,
    seed: int | None,
    progress: Callable[[float], None] = lambda fraction: None,
) -> tuple[Estimate, HeadErrors | None]:
    """
    Run the agent on observations drawn from the exact belief. No hidden state is drawn, and no reward is.

    :param agent: The agent
    :param optimum: A good value function of ``agent.model``. It lowers the variance and cannot bias the mean.
    :param episodes: The number of episodes
    :param deterministic: Take the likeliest action rather than sample one
    :param seed: The seed
    :param progress: Called with the fraction that is done
    """
    model, rng = agent.model, np.random.default_rng(seed)
    baseline = _Baseline(Filter(model, drop_terminal=True), optimum)
    heads = _HeadCheck(agent) if agent.predicts else None
    starts = baseline.filter.start()
    first = rng.choice(len(starts.obs), episodes, p=starts.probability)
    choices = [baseline.look(starts.belief(child)) for child in range(len(starts.obs))]
    looks, obs, state = [choices[child] for child in first], starts.obs[first], None
    totals, running = np.full(episodes, baseline.values(starts.table).sum()), np.arange(episodes)
    steps = simulated_steps(model.discount)
    for step in range(steps):
        probs, z, state = agent.decide(obs, state)
        if deterministic:
            probs = np.eye(model.n_actions)[probs.argmax(axis=1)]
        # Averaging over the actions counts a blunder that is too rare to be drawn.
        totals[running] += model.discount**step * (probs * np.array([look.advantage for look in looks])).sum(axis=1)
        if heads and step < CHECKED_STEPS and (count := int(running.searchsorted(CHECKED_EPISODES))):
            heads.add([look.belief for look in looks[:count]], z[:count], probs[:count], model.discount**step)
        for_action, for_obs = rng.random((2, len(looks)))
        actions = (probs.cumsum(axis=1)[:, :-1] <= for_action[:, None]).sum(axis=1)
        draws = list(map(_Lookahead.draw, looks, actions.tolist(), for_obs.tolist()))
        going = np.array([draw is not None for draw in draws])
        running = running[going]
        if not running.size:
            break
        looks = [baseline.look(draw[0]) for draw in draws if draw]
        obs, state = np.array([draw[1] for draw in draws if draw]), agent.record(state[going], actions[going])
        progress(1 - (1 - step / steps) * len(running) / episodes)

    tail = model.discount**steps * model.trivial_bound * len(running) / episodes
    mean, half = (
        float(totals.mean()),
        float(stats.t.ppf(0.975, episodes - 1) * totals.std(ddof=1) / episodes**0.5 + tail),
    )
    return Estimate(mean, mean - half, mean + half, episodes), heads.result() if heads else None
