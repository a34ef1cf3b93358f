"""The ``sb3-ais`` command. Each subcommand loads only what it needs."""

import argparse
import sys
from importlib import import_module

from sb3_ais import __version__
from sb3_ais.zoo.search_path import search_current_folder

#: The module of each ``<name>_command`` function, and what it does
COMMANDS = {
    "train": ("zoo.launch", "train an agent; takes the RL Zoo's flags"),
    "enjoy": ("zoo.launch", "run a trained agent; takes the RL Zoo's flags"),
    "benchmark": ("cli.benchmark", "run algorithms x tasks x seeds x variants"),
    "plot": ("cli.benchmark", "draw and summarise the results of a benchmark"),
    "offline": ("cli.offline", "make an agent from a Minari dataset"),
    "solve": ("cli.planning", "bound the optimal value of a .POMDP file"),
    "certify": ("cli.planning", "say how far from optimal an agent is on a finite model"),
}
#: These run users' own envs and callbacks, whose errors need their tracebacks.
TRACEBACKS = ("train", "enjoy")
#: These import users' modules.
USERS_MODULES = ("train", "enjoy", "benchmark", "certify")


def main(argv: list[str] | None = None) -> None:
    """Run a subcommand."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="sb3-ais",
        description="\n".join(f"{name:10} {about}" for name, (_, about) in COMMANDS.items()),
        epilog="sb3-ais COMMAND --help lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    name = parser.parse_args(argv[:1]).command
    if name in USERS_MODULES:
        search_current_folder()
    command = getattr(import_module(f"sb3_ais.{COMMANDS[name][0]}"), f"{name}_command")
    try:
        command(argv[1:])
    except (ValueError, OSError) as error:
        if name in TRACEBACKS:
            raise
        parser.exit(1, f"sb3-ais {name}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"sb3-ais {name}: interrupted\n")
