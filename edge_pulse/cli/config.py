"""Fills a command's options from the command line, then the environment, then a TOML file."""

import argparse
import codecs
import difflib
import os
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli

from edge_pulse.cli.options import MAX_PASSWORD_BYTES
from edge_pulse.cli.parser import CommandLineOnly, Parser
from edge_pulse.errors import EdgePulseError

_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_MAX_COUNT = 100

_PREFIX = "EDGE_PULSE_"
# These make up a fleet of their own, so a real fleet's broker, folder or seed is not meant for
# them. They read only their own table.
_EXPERIMENTS = ("bench", "demo", "simulate")
_PASSWORDS = ("password", "password-file")
_MAX_FILE_BYTES = 2**20

Table = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    """One option's value from a file or a variable, which gets the command line's checks."""

    key: str
    value: Any = field(repr=False)
    origin: str  # for messages
    folder: Path | None = None  # that of its file; None for a variable

    def apply(self, parser: Parser, action: argparse.Action, args: argparse.Namespace) -> bool:
        """Return False if the value leaves the option out, as `false` and `[]` do."""
        if self.key == "password":
            args.password = self._password()
            return True
        if isinstance(action, argparse.BooleanOptionalAction):
            is_negative = f"--no-{self.key}" not in action.option_strings
            setattr(args, action.dest, self._is_on() != is_negative)
            return True
        uses = self._uses(action, parser.arguments[action].kind)
        for values in uses:
            if isinstance(action, CommandLineOnly):
                action.refuse(parser.prog, values)
            else:
                action(parser, args, values, f"--{self.key}")
        return bool(uses)

    def _uses(self, action: argparse.Action, kind: object) -> list[Any]:
        """What argparse would pass to the action, for each time that the option is written."""
        if kind == "count":
            text = self._text(self.value)
            if text not in map(str, range(_MAX_COUNT + 1)):
                raise self._error(f"it takes a whole number from 0 to {_MAX_COUNT}")
            return [[]] * int(text)
        if action.nargs == 0:
            return [[]] if self._is_on() else []
        if action.nargs == "?" and isinstance(self.value, bool):
            const = action.const
            bare = self._converted(action, const) if isinstance(const, str) else const
            return [bare] if self.value else []
        is_repeatable = kind in ("append", "extend")
        if action.nargs in (None, "?"):
            items = self._items() if is_repeatable else [self.value]
            return [self._converted(action, item) for item in items]
        items = self._items()
        if not items:
            return [[]] if action.nargs == "*" else []
        rows = items if is_repeatable and all(isinstance(i, list) for i in items) else [items]
        if isinstance(action.nargs, int) and any(len(row) != action.nargs for row in rows):
            raise self._error(f"it takes {action.nargs} values")
        return [[self._converted(action, item) for item in row] for row in rows]

    def _items(self) -> list[Any]:
        if self.folder is not None:
            return self.value if isinstance(self.value, list) else [self.value]
        if self.key == "broker":
            return [self.value]  # split later, as a password in a URL may hold a quote
        try:
            return shlex.split(self.value)
        except ValueError as error:
            raise self._error(f"{error}; separate values with spaces, as in a shell") from None

    def _converted(self, action: argparse.Action, item: object) -> Any:
        text = self._text(item)
        convert = action.type if callable(action.type) else str
        try:
            value = convert(text)
            if isinstance(value, Path):
                if not text:
                    raise self._error("the path is empty; give one, or remove the key")
                value = convert(str((self.folder or Path()) / Path(text).expanduser()))
        except argparse.ArgumentTypeError as error:
            raise self._error(str(error)) from None
        except (TypeError, ValueError, RuntimeError):
            kind = {"int": "whole number", "float": "number"}.get(getattr(convert, "__name__", ""))
            raise self._error(f"{text!r} is not a valid {kind or 'value'}") from None
        if action.choices is not None and value not in action.choices:
            raise self._error(f"{text!r} is not one of {', '.join(map(str, action.choices))}")
        return value

    def _text(self, item: object) -> str:
        if isinstance(item, bool) or not isinstance(item, str | int):
            raise self._error("it takes a number, or text in quotes")
        text = str(item)
        if "\0" in text:
            raise self._error("it holds a NUL character; remove that")
        return text if self.folder else text.strip()

    def _is_on(self) -> bool:
        word = str(self.value).strip().lower()
        if word not in _YES + _NO:
            raise self._error("it takes true or false")
        return word in _YES

    def _password(self) -> str:
        if not isinstance(self.value, str):
            raise self._error("put the password in quotes")
        password = self.value.rstrip("\r\n")
        try:
            size = len(password.encode())
        except UnicodeEncodeError:
            size = 0
        if not 0 < size <= MAX_PASSWORD_BYTES:
            raise self._error(f"a password is 1 to {MAX_PASSWORD_BYTES:,} bytes of UTF-8")
        return password

    def _error(self, problem: str) -> EdgePulseError:
        return EdgePulseError(f"{self.origin}: {problem}")


Layer = dict[str, Setting]


def parse(
    root: Parser, arguments: list[str], commands: Collection[str], load: Callable[[str], Parser]
) -> argparse.Namespace:
    """`load` gives another command's parser. It is called only for keys that this one lacks."""
    args = root.read(arguments)
    chain = [root]
    while chain[-1].chosen:
        chain.append(chain[-1].subcommands[chain[-1].chosen])
    options = {key for parser in chain for key in parser.options}

    layers = [] if root.chosen in _EXPERIMENTS else [_environment(options)]
    name = getattr(args, "config", os.environ.get(f"{_PREFIX}CONFIG", "").strip())
    args.config = Path(os.path.expanduser(name)) if name else None  # noqa: PTH111 (never raises)
    if args.config:
        table = read_config(args.config)
        _check_top_level(args.config, table, options, commands, load)
        layers += _file_layers(args.config, table, chain)
    for parser in chain:
        _fill(parser, layers, args)
    return args


@contextmanager
def environment_for(command: str | None) -> Iterator[None]:
    """Keep a real fleet's options from the agents that an experiment starts."""
    names = [name for name in os.environ if name.startswith(_PREFIX) and command in _EXPERIMENTS]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def read_config(path: Path) -> Table:
    """Its tables' keys get one spelling."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise EdgePulseError(
            f"cannot read the config file {path} ({error.strerror}); "
            "check --config and EDGE_PULSE_CONFIG"
        ) from error
    if len(data) > _MAX_FILE_BYTES:
        raise EdgePulseError(f"{path} is over 1 MiB; pass a TOML file of options")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
        # Floats stay as they were typed, or the channel 1.10 would become 1.1.
        return _respelled(tomli.loads(text, parse_float=str), path)
    except UnicodeDecodeError:  # not chained: it holds the file, and so the password
        raise EdgePulseError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise EdgePulseError(
            f'{path} is not valid TOML: {error}; write each key once, as key = "text", '
            "with straight quotes ('single' ones around a backslash)"
        ) from None


def _respelled(table: Table, path: Path) -> Table:
    result: Table = {}
    for written, value in table.items():
        key = written.lower().replace("_", "-")
        if key in result:
            raise EdgePulseError(f"{path} has {key!r} twice, in two spellings; keep one")
        result[key] = _respelled(value, path) if isinstance(value, dict) else value
    return result


def _variable(key: str) -> str:
    return _PREFIX + key.upper().replace("-", "_")


def _environment(options: set[str]) -> Layer:
    values = {key: os.environ.get(_variable(key), "") for key in sorted(options)}
    return {key: Setting(key, text, _variable(key)) for key, text in values.items() if text.strip()}


def _file_layers(path: Path, table: Table, chain: list[Parser]) -> list[Layer]:
    """The layers of the running command's tables and of the top level, innermost first."""
    layers = [] if chain[0].chosen in _EXPERIMENTS else [_layer(path, table, "")]
    names: list[str] = []
    for depth, parser in enumerate(chain[1:], start=1):
        names.append(str(chain[depth - 1].chosen))
        table = table.get(names[-1], {})
        if not isinstance(table, dict):  # an option that is named like the command
            break
        title = f"[{'.'.join(names)}] "
        known = {key for owner in [*chain[:depth], *parser.tree()] for key in owner.options}
        for key, value in table.items():
            if isinstance(value, dict) and key not in parser.subcommands:
                raise _unknown(f"{path}: {title}has no table", key, parser.subcommands)
            if not isinstance(value, dict) and key not in known:
                raise _unknown(f"{path}: {title}has no option", key, known)
        layers.insert(0, _layer(path, table, title))
    return layers


def _layer(path: Path, table: Table, title: str) -> Layer:
    return {
        key: Setting(key, value, f"{path}: {title}{key}", path.absolute().parent)
        for key, value in table.items()
        if not isinstance(value, dict)
    }


def _check_top_level(
    path: Path,
    table: Table,
    options: set[str],
    commands: Collection[str],
    load: Callable[[str], Parser],
) -> None:
    def keys_of(command: str) -> set[str]:
        return {key for parser in load(command).tree() for key in parser.options}

    known = set(options)
    # The commands that own most keys come first, which spares importing the rest.
    unread = sorted(set(commands) - set(_EXPERIMENTS), key=lambda c: (c in ("agent", "serve"), c))
    for key, value in table.items():
        if isinstance(value, dict):
            if key not in commands:
                raise _unknown(f"{path}: there is no command", key, commands)
            continue
        while key not in known and unread:
            known |= keys_of(unread.pop())
        if key not in known:
            for command in _EXPERIMENTS:
                if command in commands and key in keys_of(command):
                    raise EdgePulseError(f"{path}: {key!r} is for {command}; put it in [{command}]")
            raise _unknown(f"{path}: no command has the option", key, known)


def _unknown(problem: str, key: str, known: Collection[str]) -> EdgePulseError:
    close = difflib.get_close_matches(key, sorted(known), n=1)
    remedy = f"did you mean {close[0]!r}?" if close else "remove it, or see --help for the names"
    return EdgePulseError(f"{problem} {key!r}; {remedy}")


def _fill(parser: Parser, layers: list[Layer], args: argparse.Namespace) -> None:
    options = parser.options

    def actions(*keys: str) -> set[argparse.Action]:
        return {options[key] for key in keys if key in options}

    def rivals(action: argparse.Action) -> set[argparse.Action]:
        passwords = actions(*_PASSWORDS)
        return {*parser.rivals(action), *(passwords if action in passwords else ())}

    is_set = set(parser.given)
    settled = {rival for action in is_set for rival in rivals(action)}
    for layer in layers:
        if actions("broker") & is_set and "@" in str(getattr(args, "broker", "")):
            settled |= actions("username", *_PASSWORDS)  # a stronger source's URL has a login
        taken: dict[argparse.Action, Setting] = {}
        usable = [(options[key], layer[key]) for key in layer if key in options]
        for action, setting in usable:
            if action in settled or not setting.apply(parser, action, args):
                continue
            if action in taken:
                raise EdgePulseError(
                    f"{setting.origin} cannot go with {taken[action].origin}; keep one"
                )
            taken |= dict.fromkeys(rivals(action), setting)
            is_set.add(action)
        settled |= {*taken, *(action for action, _ in usable)}

    if missing := [choices for choices in parser.needed if is_set.isdisjoint(choices)]:
        flags = [[max(a.option_strings or [a.dest], key=len) for a in one] for one in missing]
        key = flags[0][0].lstrip("-")
        parser.error(
            f"the following arguments are required: {', '.join(map(' or '.join, flags))} "
            f"(or set {key} in the --config file, or {_variable(key)})"
        )
