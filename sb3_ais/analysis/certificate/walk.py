"""Run an agent against the exact belief. No hidden state is drawn, and no reward is."""

import bisect
from itertools import compress
from typing import NamedTuple

import numpy as np

from sb3_ais.analysis.certificate.agent import Agent, Decision
from sb3_ais.tabular import AlphaPolicy
from sb3_ais.tabular.information.belief import Belief, Branches, Filter, Table
from sb3_ais.tabular.solver import backups

_CACHE_BYTES = 2e8


class Histories(NamedTuple):
    """A batch of histories: the belief after each, its last observation, and the agent's state before that."""

    beliefs: list[Belief]
    obs: np.ndarray
    state: np.ndarray


class Lookahead:
    """One belief: what each action gains on the baseline, and what can follow."""

    __slots__ = ("_cumulative", "_first", "_next", "children", "gains")

    def __init__(self, children: Branches, gains: np.ndarray):
        self.children, self.gains = children, gains
        self._first = children.action.searchsorted(np.arange(len(gains) + 1)).tolist()
        self._cumulative = [0.0, *children.probability.cumsum().tolist()]
        self._next: dict[int, tuple[Belief, int]] = {}

    def follow(self, child: int) -> tuple[Belief, int]:
        """The belief and the observation of one of the children."""
        if child not in self._next:
            self._next[child] = self.children.belief(child), int(self.children.obs[child])
        return self._next[child]

    def draw(self, action: int, uniform: float) -> tuple[Belief, int] | None:
        """The next belief and observation, or None if the episode ends."""
        first, last = self._first[action], self._first[action + 1]
        child = bisect.bisect_right(self._cumulative, self._cumulative[first] + uniform, first, last + 1) - 1
        return None if child == last else self.follow(child)


class Walker:
    """
    Extends histories, and scores each step by its gain on a baseline: a value function ``f`` on beliefs.

    For any ``f``, a policy's value is ``f(start)`` plus its expected discounted sum of those gains. The nearer that
    ``f`` and the policy are to optimal, the less this sum varies.

    :param agent: The agent
    :param optimum: A good value function of ``agent.model``
    :param seed: The seed
    """

    def __init__(self, agent: Agent, optimum: AlphaPolicy, seed: int | None):
        self.agent, self.model, self.rng = agent, agent.model, np.random.default_rng(seed)
        self._filter = Filter(self.model, drop_terminal=True)
        self.starts = self._filter.start()
        # Any subset of the vectors keeps the sum's mean, so a model with dense beliefs takes only the newest.
        work = len(self._filter.branch(Belief.from_dense(self.model.start)).mass)
        self._vectors = optimum.vectors[-max(32, 500_000 // max(1, work)) :].T.copy()
        self._known: dict[Belief, Lookahead] = {}
        self._bytes = 0

    def baseline(self, beliefs: Table) -> np.ndarray:
        """``f`` of each belief."""
        return backups.best_products(beliefs, self._vectors)

    def gain_range(self) -> tuple[float, float]:
        """The least and the most that a step can gain, at any belief. An episode that has ended gains 0."""
        model, live = self.model, ~self.model.is_terminal
        vectors = self._vectors * live[:, None]
        top, least, most = vectors.max(axis=1, keepdims=True), 0.0, 0.0
        # At any belief, f is no less than each vector, equal to one of them, and no more than their top.
        for reward, moves in zip(model.reward[:, :, None], model.transition, strict=True):
            plans, best = (reward + model.discount * (moves @ later) for later in (vectors, top))
            least = min(least, max((plans - top)[live].min(axis=0).max(), (plans - vectors)[live].min()))
            most = max(most, (best - vectors)[live].max(axis=0).min())
        return float(least), float(most)

    def look(self, belief: Belief) -> Lookahead:
        """Look one step ahead of a belief."""
        known = self._known.get(belief)
        if known is None:
            if self._bytes > _CACHE_BYTES:
                self._known, self._bytes = {}, 0
            children = self._filter.branch(belief)
            future = np.bincount(children.action, self.baseline(children.table), self.model.n_actions)
            here = self.baseline((np.array([0, len(belief.mass)]), belief.states, belief.mass))
            gains = self._filter.reward(belief) + self.model.discount * future - here
            known = self._known[belief] = Lookahead(children, gains)
            self._bytes += 2000 + 16 * len(children.mass) + 100 * len(children.obs)
        return known

    def begin(self, chosen: np.ndarray) -> Histories:
        """The histories that these entries of ``starts`` begin."""
        beliefs = {child: self.starts.belief(child) for child in set(chosen.tolist())}
        return Histories([beliefs[c] for c in chosen.tolist()], self.starts.obs[chosen], self.agent.start(len(chosen)))

    def extend(self, steps: list[tuple[Belief, int]], state: np.ndarray, actions: np.ndarray) -> Histories:
        """The histories after some decisions' states, their actions, and the belief and observation that followed."""
        obs = np.array([obs for _, obs in steps], np.int64)
        return Histories([belief for belief, _ in steps], obs, self.agent.record(state, actions) if steps else state)

    def step(
        self, histories: Histories, wanted: np.ndarray | bool = True
    ) -> tuple[Decision, np.ndarray, np.ndarray, Histories]:
        """
        Draw one step of each history.

        :param histories: The histories
        :param wanted: Which of them to keep if their episodes go on
        :return: The agent's decisions, the mean gain of each, which histories were kept, and those histories
        """
        decision = self.agent.decide(histories.obs, histories.state)
        for_action, for_obs = self.rng.random((2, len(histories.obs)))
        actions = (decision.probs.cumsum(axis=1)[:, :-1] <= for_action[:, None]).sum(axis=1)
        gains, draws = [], []
        for belief, action, uniform in zip(histories.beliefs, actions.tolist(), for_obs.tolist(), strict=True):
            look = self.look(belief)
            gains.append(look.gains)
            draws.append(look.draw(action, uniform))
        going = np.array([draw is not None for draw in draws]) & wanted
        after = self.extend(list(compress(draws, going.tolist())), decision.state[going], actions[going])  # type: ignore[arg-type]
        return decision, (decision.probs * gains).sum(axis=1), going, after
