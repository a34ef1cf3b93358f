"""Copy a trained AISPPO agent for the manual's pictures: with no optimiser state, and weights rounded to 16 bits."""

import argparse
import io
import zipfile
from pathlib import Path

from sb3_ais import AISPPO

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", type=Path)
    parser.add_argument("copy", type=Path, help="such as benchmarks/results/demo_agent.zip")
    args = parser.parse_args()
    model, saved = AISPPO.load(args.agent), io.BytesIO()
    model.policy.optimizer.state.clear()
    for weights in model.policy.parameters():
        weights.data.copy_(weights.data.bfloat16())
    model.save(saved)
    # SB3 does not compress its archives.
    with zipfile.ZipFile(saved) as plain, zipfile.ZipFile(args.copy, "w", zipfile.ZIP_LZMA) as small:
        for name in plain.namelist():
            small.writestr(name, plain.read(name))
