"""Gives one option a value from a file or a variable, with the command line's checks."""

import argparse
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edge_pulse.cli.options import MAX_PASSWORD_BYTES
from edge_pulse.cli.parser import CommandLineOnly, Parser
from edge_pulse.errors import EdgePulseError

_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_MAX_COUNT = 100


@dataclass(frozen=True)
class Setting:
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
