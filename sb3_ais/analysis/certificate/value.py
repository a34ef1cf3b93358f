"""The agent's own value: an exact sum over its likely histories, and a sample of all the others."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sb3_ais.analysis.certificate.confidence import mean_interval
from sb3_ais.analysis.certificate.walk import Histories, Walker

#: The largest 1 / (1 - discount). An episode takes twice as many steps on average.
MAX_HORIZON = 15_000
#: Histories whose children are listed at a time
_BLOCK = 1000
#: Relative errors to allow for: of the network's float32 probabilities, and of beliefs that are taken for equal
_NETWORK_ROUNDING, _BELIEF_ROUNDING = 1e-5, 1e-10

#: Builds the histories at some positions of a list that is too long to build whole
Pick = Callable[[np.ndarray], Histories]


@dataclass(frozen=True)
class Estimate:
    """An estimate, with an interval that holds the truth for at least 95% of seeds, whatever the task and the agent."""

    mean: float
    low: float
    high: float
    episodes: int


def check_horizon(discount: float) -> None:
    """Refuse a discount whose episodes are too long to simulate."""
    if discount > 1 - 1 / MAX_HORIZON:
        raise ValueError(
            f"A discount of {discount} looks {1 / (1 - discount):,.0f} steps ahead; the limit is {MAX_HORIZON:,}."
        )


class _Tree:
    """
    The tree of histories, each weighted by its probability and its discount.

    Those that weigh at least ``1 / episodes`` are summed. Of the histories that first fall below that, ``drawn`` holds
    ``episodes`` independent draws by weight, and ``rest`` is the whole weight.
    """

    def __init__(self, walker: Walker, episodes: int):
        self.walker, self.episodes, self.rest = walker, episodes, 0.0
        self.drawn = walker.begin(np.zeros(episodes, np.int64))
        self._waiting: list[tuple[Histories, np.ndarray]] = []
        values = walker.baseline(walker.starts.table)
        #: The baseline at the start plus the gains of the summed histories, and the sizes of those two parts' terms
        self.total, self.size, self.gains_size = float(values.sum()), float(np.abs(values).sum()), 0.0
        self._sort_out(walker.starts.probability, walker.begin)
        while self._waiting:
            self._expand(*self._waiting.pop())

    def _expand(self, histories: Histories, weights: np.ndarray) -> None:
        decision = self.walker.agent.decide(histories.obs, histories.state)
        looks = list(map(self.walker.look, histories.beliefs))
        gains = weights[:, None] * decision.probs * [look.gains for look in looks]
        self.total, self.gains_size = self.total + gains.sum(), self.gains_size + np.abs(gains).sum()
        counts = [len(look.children.obs) for look in looks]
        parent = np.arange(len(looks)).repeat(counts)
        action = np.concatenate([look.children.action for look in looks])
        chance = np.concatenate([look.children.probability for look in looks]) * decision.probs[parent, action]

        def pick(chosen: np.ndarray) -> Histories:
            owners = parent[chosen]
            children = chosen - parent.searchsorted(owners)
            steps = [looks[at].follow(child) for at, child in zip(owners.tolist(), children.tolist(), strict=True)]
            return self.walker.extend(steps, decision.state[owners], action[chosen])

        self._sort_out(self.walker.model.discount * weights[parent] * chance, pick)

    def _sort_out(self, weights: np.ndarray, pick: Pick) -> None:
        is_likely, rng = weights * self.episodes >= 1, self.walker.rng
        likely, light = np.flatnonzero(is_likely), np.where(is_likely, 0, weights)
        for first in range(0, len(likely), _BLOCK):
            block = likely[first : first + _BLOCK]
            self._waiting.append((pick(block), weights[block]))
        weight = float(light.sum())
        self.rest += weight
        # Each draw moves to the newcomers with their share of the weight so far.
        if weight and (count := rng.binomial(self.episodes, weight / self.rest)):
            slots = rng.choice(self.episodes, count, replace=False)
            new = pick(rng.choice(len(light), count, p=light / weight))
            self.drawn.obs[slots], self.drawn.state[slots] = new.obs, new.state
            for slot, belief in zip(slots.tolist(), new.beliefs, strict=True):
                self.drawn.beliefs[slot] = belief


def _mean_gains(walker: Walker, histories: Histories, progress: Callable[[float], None]) -> np.ndarray:
    """
    Continue each history for a random number of steps, and return its mean gain per step.

    With P(n steps) = n (1 - g)^2 g^(n - 1), step t counts (1 - g) g^t on average. So no tail is cut off.
    """
    lengths = 1 + walker.rng.negative_binomial(2, 1 - walker.model.discount, len(histories.obs))
    totals, running, step = np.zeros(len(lengths)), np.arange(len(lengths)), 0
    while running.size:
        step += 1
        _, gains, going, histories = walker.step(histories, lengths[running] > step)
        totals[running] += gains
        running = running[going]
        progress(1 - len(running) / len(lengths))
    return totals / lengths


def estimate_value(walker: Walker, episodes: int, ceiling: float, progress: Callable[[float], None]) -> Estimate:
    """
    Estimate the value of ``walker.agent``.

    :param walker: The agent and its model
    :param episodes: The number of episodes
    :param ceiling: A bound on the value of any policy
    :param progress: Called with the fraction that is done
    """
    progress(0)
    tree, horizon = _Tree(walker, episodes), 1 / (1 - walker.model.discount)
    rest = np.zeros(3)
    if tree.rest:
        gains = _mean_gains(walker, tree.drawn, progress)
        rest = tree.rest * horizon * np.array([gains.mean(), *mean_interval(gains, *walker.gain_range())])
    rounding = _NETWORK_ROUNDING * tree.gains_size + _BELIEF_ROUNDING * horizon * tree.size
    floor = horizon * walker.model.reward.min()
    mean, low, high = (np.clip(tree.total + rest, floor, ceiling) + rounding * np.array([0, -1, 1])).tolist()
    return Estimate(min(max(mean, low), high), low, high, episodes)
