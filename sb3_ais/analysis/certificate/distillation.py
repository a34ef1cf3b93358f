"""Distil a recurrent agent into a finite-state controller, by merging the histories that it encodes alike."""

import heapq
from collections.abc import Callable

import numpy as np

from sb3_ais.analysis.certificate.agent import Agent, Decision
from sb3_ais.tabular import Controller, Memory
from sb3_ais.tabular.information.belief import Belief, Branches, Filter

#: Each try merges within this fraction of the radius of the one before.
SHRINK, TRIES = 0.7, 14


class _Graph:
    """
    The controller for one radius. A node is a history, and takes the agent's likeliest action there.

    A longer history joins the nearest node that has its action, if its z is within the radius; if not, it becomes a
    node. Likely histories go first, so that running out of nodes costs little.
    """

    def __init__(self, agent: Agent, radius: float, max_nodes: int):
        self.agent, self.radius, self.max_nodes = agent, radius, max_nodes
        model, beliefs = agent.model, Filter(agent.model, drop_terminal=True)
        everything = np.arange(model.n_observations)
        first = agent.decide(everything, agent.start(len(everything)))
        self.z, self.actions = np.empty((max_nodes, first.z.shape[1])), np.empty(max_nodes, np.int64)
        self.nodes: list[tuple[Belief, np.ndarray]] = []
        self.queue: list[tuple[float, int]] = []
        #: The longest jump that a merge made; a larger radius would change nothing
        self.longest = 0.0
        start, edges = self._place(first, beliefs.start(), 0, 1.0), {}
        while self.queue:
            priority, node = heapq.heappop(self.queue)
            (belief, state), action = self.nodes[node], int(self.actions[node])
            after = agent.record(state[None], np.array([action])).repeat(len(everything), axis=0)
            decision = agent.decide(everything, after)
            edges[node] = self._place(decision, beliefs.branch(belief), action, -priority * model.discount)
        successor = np.array([edges[node] for node in range(len(edges))])[:, None].repeat(model.n_actions, axis=1)
        self.controller = Controller(Memory(successor, start), self.actions[: len(edges)])

    def _place(self, decision: Decision, children: Branches, action: int, weight: float) -> np.ndarray:
        """Find or make the node after each observation."""
        possible = np.flatnonzero(children.action == action)
        child_of = {int(children.obs[c]): c for c in possible[np.argsort(-children.probability[possible])]}
        targets = np.zeros(len(decision.z), np.int64)
        # What this history rules out may follow another that joins its node, so those edges need a target too.
        for obs in [*child_of, *(y for y in range(len(targets)) if y not in child_of)]:
            size, choice = len(self.nodes), decision.probs[obs].argmax()
            peers = np.flatnonzero(self.actions[:size] == choice)
            pool = peers if peers.size else np.arange(size)
            distances = np.linalg.norm(self.z[pool] - decision.z[obs], axis=1)
            near = peers.size and distances.min() <= self.radius
            if near or obs not in child_of or size == self.max_nodes:
                targets[obs] = pool[distances.argmin()]
                if near and obs in child_of:
                    self.longest = max(self.longest, distances.min())
            else:
                targets[obs], self.z[size], self.actions[size] = size, decision.z[obs], choice
                self.nodes.append((children.belief(child_of[obs]), decision.state[obs]))
                heapq.heappush(self.queue, (-weight * children.probability[child_of[obs]], size))
        return targets


def extract_controller(agent: Agent, max_nodes: int, enough: float, progress: Callable[[float], None]) -> Controller:
    """
    Try ever finer controllers, and return the best.

    :param agent: The agent
    :param max_nodes: The most nodes to use
    :param enough: Stop at a controller worth this much
    :param progress: Called with the fraction that is done
    """
    model, radius = agent.model, np.inf
    tries: list[tuple[Controller, float]] = []
    for attempt in range(TRIES):
        graph = _Graph(agent, radius, max_nodes)
        tries.append((graph.controller, graph.controller.value(model)))
        progress((attempt + 1) / TRIES)
        if tries[-1][1] >= enough or len(graph.nodes) == max_nodes or graph.longest == 0:
            break
        radius = SHRINK * graph.longest
    best = max(value for _, value in tries)
    return next(c for c, value in tries if value >= best - 1e-9 * abs(best)).minimised(model)
