"""Steps per second on a GPU, beside RecurrentPPO on that GPU, and beside ourselves on one and on four CPU threads."""

import argparse
import functools

import numpy as np
from speed import OURS, PEER, on_threads, race, spread, trainer  # Before torch, so that it has one thread

# isort: split
import torch as th
from doc_tables import render
from measured import add_results_option, save
from settings import Setting

SETTINGS = [
    Setting("discrete", 8, 128, 256, 4, length=10),
    Setting("KeyCorridorS3R3", 32, 32, 256, 2),
    Setting("vector", 64, 32, 1024, 3, length=50),
    Setting("vector", 256, 32, 2048, 2, length=50),
    Setting("vector", 1024, 32, 8192, 2, length=50),
    Setting("KeyCorridorS3R3", 1024, 32, 8192, 2),
    Setting("vector", 8, 128, 256, 4, length=200, width=512),
    Setting("image", 8, 64, 256, 2, length=100),
    Setting("image", 64, 32, 512, 2, length=100),
]


def measure(setting):
    ours, cpu = (trainer(setting.make_model(OURS, device=device)) for device in ("cuda", "cpu"))
    contenders = {"ours": ours, "peer": trainer(setting.make_model(PEER, device="cuda")), "one": cpu}
    contenders["four"] = functools.partial(on_threads, 4, cpu)
    race({"ours": ours}, 0, 2)
    rates = race(contenders, 0.2, 3)
    row = dict(zip(("kind", "batches", "lstm"), str(setting).split(" | "), strict=True))
    row |= {name: np.median(rate) * setting.n_envs * setting.n_steps for name, rate in rates.items()}
    return row | {"ratio": spread(rates["ours"] / rates["peer"]), "auto": setting.make_model(OURS).device.type}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_results_option(parser)
    folder = parser.parse_args().results
    if not th.cuda.is_available():
        parser.error("torch finds no GPU")
    rows = [measure(setting) for setting in SETTINGS]
    save(folder / "speed_gpu.json", {"gpu": th.cuda.get_device_name(), "torch": th.__version__, "rows": rows})
    print(render("speed_gpu", folder))
