"""Draw the pictures of the planning tutorial, from a trained Tiger agent."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_ais import AISPPO, tabular as tb
from sb3_ais.analysis import certify, inspect

TIGER = tb.tiger()
COLOURS = ["#0072B2", "#E69F00", "#009E73"]


def value_function(axes: Axes, model: tb.POMDP) -> None:
    # A solution is exact only at the beliefs that its start can reach, so pool those of many starts.
    tables = model.transition, model.observation, model.reward, model.discount
    parts = [tb.solve(tb.POMDP(*tables, start=[p, 1 - p])).policy for p in np.linspace(0, 1, 21)]
    policy = tb.AlphaPolicy(np.vstack([part.vectors for part in parts]), np.hstack([part.actions for part in parts]))
    left = np.linspace(0, 1, 1001)
    beliefs = np.column_stack([left, 1 - left])
    axes.plot(
        left,
        beliefs @ policy.vectors[np.unique((beliefs @ policy.vectors.T).argmax(axis=1))].T,
        color="0.8",
        linewidth=0.8,
    )
    for action, name in enumerate(TIGER.actions):
        values = np.where(policy(beliefs) == action, policy.value(beliefs), np.nan)
        axes.plot(left, values, color=COLOURS[action], linewidth=3, label=name)
    axes.set(xlim=(0, 1), ylim=(15, 30), xlabel="P(tiger is left)", ylabel="Value", title="Tiger's optimal value")
    axes.legend(loc="upper center", ncols=3, frameon=False)


def learnt_state(axes: Axes, agent: AISPPO) -> None:
    env, rng = gym.make("sb3_ais/Tiger-v0"), np.random.default_rng(0)
    zs, beliefs, choices = [], [], []
    for episode in range(8):
        (obs, _), belief, state = env.reset(seed=episode), TIGER.start, None
        for _ in range(100):
            choice = int(agent.predict(obs, state, np.array([state is None]), deterministic=True)[0])
            # Some extra listening shows beliefs that the agent would not wait for.
            action = 0 if rng.random() < 0.3 else choice
            insight = inspect(agent, obs, state, action=action)
            zs.append(np.ravel(insight.z))
            beliefs.append(belief[0])
            choices.append(choice)
            obs, state = env.step(action)[0], insight.state
            belief = tb.update_belief(TIGER, belief, action, obs)
    # Fit on the first four episodes and show the other four.
    inputs, truth, chosen = np.column_stack([zs, np.ones(len(zs))]), np.array(beliefs), np.array(choices)[400:]
    reading, truth = inputs[400:] @ np.linalg.lstsq(inputs[:400], truth[:400], rcond=1e-4)[0], truth[400:]
    axes.plot([0, 1], [0, 1], color="0.8", linewidth=0.8, zorder=0)
    for action, name in enumerate(TIGER.actions):
        axes.scatter(
            truth[chosen == action], reading[chosen == action], s=22, alpha=0.6, color=COLOURS[action], label=name
        )
    fit = 1 - np.mean((reading - truth) ** 2) / truth.var()
    axes.set(
        xlabel="True P(tiger is left)",
        ylabel="Linear read-out of z",
        title=f"The learnt z holds the belief (R² = {fit:.3f})",
    )
    axes.legend(title="The agent's action", frameon=False)


def controller_graph(axes: Axes, agent: AISPPO) -> None:
    certificate = certify(agent, TIGER)
    controller = certificate.controller
    used, _ = controller.used_edges(TIGER)
    chain = controller.chain(TIGER)
    # Nodes stand in the order of the belief that they hold on average.
    visits = np.linalg.solve(np.eye(len(chain.node)) - TIGER.discount * chain.transition.T.toarray(), chain.start)
    left = np.bincount(chain.node, visits * (chain.state == 0)) / np.bincount(chain.node, visits)
    place = left.argsort().argsort()
    for node, action in enumerate(controller.policy.argmax(axis=1)):
        label = TIGER.actions[action].replace("-", "\n") + "\n(start)" * bool(node in controller.memory.start)
        axes.scatter(place[node], 0, s=2300, color=COLOURS[action], zorder=2)
        axes.text(place[node], 0, label, color="white", weight="bold", ha="center", va="center", size=9)
        targets = controller.memory.successor[node, action]
        for target in np.unique(targets[used[node, action]]):
            heard = np.flatnonzero(targets == target)
            begin, end = place[node], place[target]
            arrow = {
                "arrowstyle": "-|>",
                "connectionstyle": "arc3,rad=-0.7",
                "shrinkA": 25,
                "shrinkB": 25,
                "color": "0.3",
            }
            axes.annotate("", (end, 0), (begin, 0), arrowprops=arrow)
            text = TIGER.observations[heard[0]].removeprefix("hear-") if len(heard) == 1 else "either"
            height = 0.35 * (end - begin) + 0.07 * np.sign(end - begin)
            axes.text((begin + end) / 2, height, text, ha="center", va="center", size=8)
    title = f"The extracted controller: value {certificate.controller_value:.3f}"
    axes.set(xlim=(-0.5, controller.n_nodes - 0.5), ylim=(-0.9, 0.9), aspect="equal", title=title)
    axes.axis("off")


def bound_and_loss(axes: Axes, optimum: tb.Solution) -> None:
    resolutions = np.unique(np.geomspace(2, 100_000, 70).astype(int))
    results = [tb.quantise_beliefs(TIGER, n, optimum) for n in resolutions]
    axes.axhline(TIGER.trivial_bound, color="0.5", linestyle="--", label="trivial bound")
    axes.plot(resolutions, [result.bound for result in results], color=COLOURS[0], label="AIS bound")
    axes.plot(resolutions, [result.loss.high for result in results], "o", ms=4, color=COLOURS[1], label="true loss")
    axes.set(xscale="log", xlabel="Steps of the belief grid", ylabel="Loss", title="Quantising Tiger's belief")
    axes.set_yscale("symlog", linthresh=0.1)
    axes.set_ylim(-0.05, 4e4)
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.6, 0.12))


def draw(path: Path, agent: Path, name: str) -> None:
    figure = Figure(figsize=(6.4, 2.7 if name == "controller" else 3.6), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    if name == "value":
        value_function(axes, TIGER)
    elif name == "bound":
        bound_and_loss(axes, tb.solve(TIGER, 1e-6))
    else:
        {"state": learnt_state, "controller": controller_graph}[name](axes, AISPPO.load(agent))
    figure.savefig(path, dpi=120)
