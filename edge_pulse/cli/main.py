"""Finds a subcommand by its entry point and runs it.

A subcommand is a module with a docstring, `add_arguments(parser)` and `run(args) -> int`. Small
ones share a module: each is a function with a docstring, which adds the arguments to a parser and
sets `run` as a default. Heavy imports wait until `run`, so that `--help` works without any extra.
"""

import inspect
import io
import logging
import sys
from importlib.metadata import entry_points

from edge_pulse.cli import config
from edge_pulse.cli.parser import Parser
from edge_pulse.errors import EdgePulseError, out_of_memory
from edge_pulse.events import printable
from edge_pulse.version import VERSION

_COMMANDS = "edge_pulse.commands"
_INTERRUPTED = 130


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    parser, commands = _parser(_command_in(arguments)), entry_points(group=_COMMANDS).names
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale must not fail on a name
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("edge_pulse").setLevel(logging.INFO)
    try:
        args = config.parse(parser, arguments, commands, _parser)
        with config.environment_for(parser.chosen):
            return int(args.run(args))
    except (EdgePulseError, OSError) as error:
        lines = "\n".join(printable(line) for line in str(error).split("\n"))
        print(f"edge-pulse: {lines}", file=sys.stderr)
        return 1
    except MemoryError:
        print(f"edge-pulse: {out_of_memory('finish this command')}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _command_in(arguments: list[str]) -> str:
    first = arguments[0] if arguments else ""
    skipped = 2 if first == "--config" else 1 if first.startswith("--config=") else 0
    return "".join(arguments[skipped : skipped + 1])


def _parser(chosen: str) -> Parser:
    parser = Parser(
        prog="edge-pulse", description="Keep robots on bad networks running the newest policy."
    )
    parser.add_argument("--version", action="version", version=VERSION)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = entry_points(group=_COMMANDS)
    for command in commands.select(name=chosen) or commands:
        code = command.load()
        text = inspect.cleandoc(code.__doc__)
        subparser = subparsers.add_parser(command.name, help=text.splitlines()[0], description=text)
        if callable(code):
            code(subparser)
        else:
            code.add_arguments(subparser)
            subparser.set_defaults(run=code.run)
    return parser
