"""Train KeyCorridorS3R3 from its YAML entry, and leave the model and three pictures in demo/."""

import tempfile
from pathlib import Path

import gymnasium as gym
from matplotlib.figure import Figure

from sb3_ais.analysis import draw_predictions, record_gif
from sb3_ais.benchmark.plan import Protocol, plan_runs
from sb3_ais.benchmark.run import LearningCurve, final_returns, set_up

TASK, OUT = "MiniGrid-KeyCorridorS3R3-v0", Path("demo")

(run,) = plan_runs(["ais_ppo"], [TASK], seeds=[0], variants=[], protocol=Protocol())
curve = LearningCurve(run.protocol)
print(f"Training on {TASK}. The first run also compiles the kernels.")
with tempfile.TemporaryDirectory() as folder:
    manager, model = set_up(run, Path(folder))
    model.learn(manager.n_timesteps, [*manager.callbacks, curve], progress_bar=True)
    model.env.close()
score = final_returns(manager, model, 200)["final_return"]
steps, seconds, returns = zip(*curve.points, strict=True)
print(f"Return on 200 new levels: {score:.3f}, after {steps[-1]:,} steps in {seconds[-1]:.0f} s")

model.save(OUT / "model.zip")
figure = Figure(figsize=(6, 3.5), layout="constrained")
figure.add_subplot(title=TASK, xlabel="environment steps", ylabel="training return").plot(steps, returns)
figure.savefig(OUT / "curve.png")
record_gif(model, gym.make(TASK), OUT / "episodes.gif")
draw_predictions(model, gym.make(TASK), OUT / "predictions.png")
print(f"Wrote curve.png, episodes.gif, predictions.png and model.zip to {OUT}/")
