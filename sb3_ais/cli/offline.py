"""The command ``offline``."""

import argparse
from pathlib import Path
from typing import Any

from sb3_ais.cli.planning import check_output


def offline_command(argv: list[str]) -> None:
    """Go from a dataset to a saved agent."""
    parser = argparse.ArgumentParser(
        prog="sb3-ais offline", description="Make an agent from logged episodes, with no env."
    )
    parser.add_argument("dataset", help="the id of a local Minari dataset")
    parser.add_argument("-o", "--output", type=Path, required=True, help="save the agent to this file")
    parser.add_argument(
        "--method",
        choices=("improve", "imitate", "plan"),
        default="improve",
        help="learn_offline with AISDQN or AISSAC; imitate with AISPPO; or fit an AIS and plan (default: %(default)s)",
    )
    parser.add_argument("--discount", type=float, default=0.99, help="of later rewards (default: %(default)s)")
    parser.add_argument("--gradient-steps", type=int, help="the budget of improve")
    parser.add_argument("--onnx", type=Path, help="also export the agent to this file")
    parser.add_argument("--seed", type=int, default=0, help="of the networks and the training (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.gradient_steps is not None and args.method != "improve":
        parser.error("--gradient-steps is for --method improve")
    for path in (args.output, args.onnx):
        check_output(path)

    from gymnasium import spaces

    from sb3_ais import AISDQN, AISPPO, AISSAC, estimate_value, plan
    from sb3_ais.analysis import export_onnx
    from sb3_ais.data.episodes import as_episodes

    try:
        dataset = as_episodes(args.dataset)
    except ImportError as error:
        raise ValueError(error) from None
    improver = AISSAC if isinstance(dataset.action_space, spaces.Box) else AISDQN
    algorithm: Any = improver if args.method == "improve" else AISPPO
    agent = algorithm("MlpLstmPolicy", dataset, gamma=args.discount, seed=args.seed)
    if args.method == "plan":
        print(agent.ais.fit(dataset, seed=args.seed).report)
        agent = plan(agent.ais, dataset, args.discount, seed=args.seed)
    elif args.method == "imitate":
        agent.imitate(dataset)
    else:
        agent.learn_offline(dataset, *[] if args.gradient_steps is None else [args.gradient_steps])
    agent.save(args.output)
    print(f"Saved an agent that {type(agent).__name__}.load opens")
    if args.onnx:
        export_onnx(agent, args.onnx)
    if args.method == "plan":
        print(f"Its value in {agent.model}: {agent.value:.4g}")
    else:
        print(f"Its value, estimated from the logs: {estimate_value(agent, dataset):.4g}")
