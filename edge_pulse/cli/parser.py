"""An argument parser that leaves room for options from elsewhere than the command line."""

import argparse
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from edge_pulse.errors import EdgePulseError

_TRAINING_DEVICE = re.compile(r"auto|cpu|mps|cuda(:\d+)?", re.IGNORECASE)


class Declaration(NamedTuple):
    """How an argument was added, which its action does not tell."""

    kind: object  # the `action` given to add_argument, such as "append"
    heading: str | None  # of its group in the help
    exclusive: Any  # its mutually exclusive group, or None


class Parser(argparse.ArgumentParser):
    """Notes its arguments as they are added, since argparse has no public way to list them.

    Subparsers are of this class too.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.arguments: dict[argparse.Action, Declaration] = {}
        self.given: set[argparse.Action] = set()  # the options on the command line
        self.chosen: str | None = None  # the subcommand
        self.needed: list[list[argparse.Action]] = []  # one of each list must be set
        self._verbs: Any = None
        self._watch(self, None, None)
        self.add_argument(
            "--config",
            default=argparse.SUPPRESS,
            metavar="FILE",
            help="a TOML file of options; variables such as EDGE_PULSE_CONFIG set options too",
        )

    def _watch(self, container: Any, heading: str | None, exclusive: Any) -> Any:
        """Wrap the methods that add to a parser or a group. A group's class is not public."""
        add, add_group = container.add_argument, container.add_argument_group
        add_exclusive = container.add_mutually_exclusive_group

        def add_argument(*args: Any, **kwargs: Any) -> Any:
            action = add(*args, **kwargs)
            self.arguments[action] = Declaration(kwargs.get("action"), heading, exclusive)
            return action

        def add_argument_group(*args: Any, **kwargs: Any) -> Any:
            group = add_group(*args, **kwargs)
            return self._watch(group, group.title, None)

        def add_mutually_exclusive_group(**kwargs: Any) -> Any:
            group = add_exclusive(**kwargs)
            return self._watch(group, heading, group)

        for method in (add_argument, add_argument_group, add_mutually_exclusive_group):
            setattr(container, method.__name__, method)
        return container

    def add_subparsers(self, **kwargs: Any) -> Any:
        self._verbs = super().add_subparsers(**{"dest": f"{self.prog} command", **kwargs})
        return self._verbs

    @property
    def subcommands(self) -> dict[str, "Parser"]:
        return dict(self._verbs.choices) if self._verbs else {}

    @property
    def options(self) -> dict[str, argparse.Action]:
        """Each option that can be set from elsewhere, by its long names without the dashes."""
        return {
            flag[2:].lower().replace("_", "-"): action
            for action, declared in self.arguments.items()
            for flag in action.option_strings
            if flag.startswith("--") and flag != "--config" and declared.kind != "version"
        }

    def tree(self) -> Iterator["Parser"]:
        yield self
        for subcommand in dict.fromkeys(self.subcommands.values()):
            yield from subcommand.tree()

    def rivals(self, action: argparse.Action) -> list[argparse.Action]:
        """The options that cannot be set along with this one, and itself."""
        group = self.arguments[action].exclusive
        return [
            other
            for other, declared in self.arguments.items()
            if other.dest == action.dest or (group and declared.exclusive is group)
        ]

    def read(self, words: list[str]) -> argparse.Namespace:
        """Parse a command line, once. It sets `given`, `chosen` and `needed` on every parser."""
        parsers = list(self.tree())
        for parser in parsers[1:]:
            parser._defer_requirements()
        args = self.parse_args(words)
        # A second pass, without defaults, leaves only what was typed.
        defaults = {a: a.default for parser in parsers for a in parser.options.values()}
        for action in defaults:
            action.default = argparse.SUPPRESS
        typed = self.parse_args(words)
        for action, default in defaults.items():
            action.default = default
        for parser in parsers:
            parser.given = {action for action in parser.options.values() if action.dest in typed}
            parser.chosen = parser._verbs and getattr(args, parser._verbs.dest, None)
        return args

    def _defer_requirements(self) -> None:
        """Move required options to `needed`. The usage line goes on showing them as required."""
        self.usage = self.format_usage().partition(": ")[2].rstrip().replace("%", "%%")
        for action in self.options.values():
            for holder in (action, self.arguments[action].exclusive):
                if holder and holder.required:
                    holder.required = False
                    self.needed.append([action] if holder is action else self.rivals(action))


class CommandLineOnly(argparse.Action):
    """An option too dangerous to inherit: its value in a variable or a file is an error.

    Obeyed or ignored, such a value could move the wrong robots. One that takes several values may
    also be repeated, and one that takes none is a switch.
    """

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(args, self.dest, None)
        if self.nargs == 0:
            values = True
        elif earlier is not None:
            if self.nargs != "+":
                parser.error(f"--{self.dest} takes one value; give it once")
            values = [*earlier, *values]
        setattr(args, self.dest, values)

    def refuse(self, command: str, values: Any) -> None:
        """Takes the place of a call, for values that were not typed."""
        if self.dest == "device" and all(map(_TRAINING_DEVICE.fullmatch, values)):
            return  # meant for train, and no reason to hold up a rollback
        key = repr(self.dest)
        remedy = f"move {key} in the config file to the table of the command that it is meant for"
        raise EdgePulseError(
            f"{command} takes --{self.dest} only from the command line; "
            f"unset EDGE_PULSE_{self.dest.upper()}, or "
            + (f"remove {key} from the config file" if self.nargs == 0 else remedy)
        )
