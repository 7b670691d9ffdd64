"""Runs the fenced blocks of a Markdown page, in order, in one folder and against one broker.

- `python` blocks run in this process and share `names`.
- `sh` blocks run a command at a time, and keep exported variables and `cd`.
- `toml` blocks are saved under the name in their first line's comment, or as edge-pulse.toml.

Every broker URL becomes that of the test's broker. A marker is any piece of a block or of a shell
command. One that matches nothing fails the run, so that no list of them goes stale.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack, suppress
from pathlib import Path

from edge_pulse import Publisher, Subscriber
from edge_pulse_sims.processes import Child
from support.waiting import wait_until

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_BROKER_URL = re.compile(r"\b(?:mqtts?|wss?)://[\w.-]+(?::\d+)?")
_TIMEOUT_S = 120


class Enough(BaseException):
    """Raise it from one of `names` to end a block's endless loop."""


class Snippets:
    """`names` are what the Python blocks assume. Put the files that they assume in `folder`."""

    def __init__(self, folder, broker_url, names=None):
        self.folder, self.names = Path(folder), dict(names or {})
        self.outputs = {}  # of each shell command that has ended
        self._broker_url, self._background = broker_url, {}
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("EDGE_PULSE_")}
        self._env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._env |= {"PWD": str(folder), "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}

    def __enter__(self):
        self._exits = ExitStack()
        self._scratch = self._exits.enter_context(tempfile.TemporaryDirectory())
        self._exits.callback(os.chdir, Path.cwd())
        os.chdir(self.folder)
        return self

    def __exit__(self, *_):
        with self._exits:
            self.stop()

    def run(self, page, *, skip=None, replace=None, background=None, before=None, after=None):
        """Each option is a dictionary by marker.

        skip: why this shell command, or this other block, cannot run here.
        replace: the text to run in the marker's place, such as fewer steps.
        background: for a command that does not end, a pattern that it prints by its block's end.
            It runs on until `stop`.
        before, after: a function without arguments, to call around the block.
        """
        tables = [table or {} for table in (skip, replace, background, before, after)]
        skip, replace, background, before, after = tables
        unused = {marker for table in tables for marker in table}

        def matches(table, text):
            found = {marker: value for marker, value in table.items() if marker in text}
            unused.difference_update(found)
            return found

        page_text = Path(page).read_text(encoding="utf-8")
        for fence in _FENCE.finditer(page_text):
            language, code = fence[2], textwrap.dedent(fence[3])
            if language not in ("sh", "python", "toml"):
                continue
            if language != "sh" and matches(skip, code):
                continue
            checks = matches(after, code)
            for hook in matches(before, code).values():
                hook()
            for old, new in matches(replace, code).items():
                code = code.replace(old, new)
            if language == "python":
                self._python(page, page_text.count("\n", 0, fence.start(3)), code)
            elif language == "toml":
                named = re.match(r"#\s*([\w.-]+\.toml)", code)
                path = self.folder / (named[1] if named else "edge-pulse.toml")
                path.write_text(self._on_loopback(code), encoding="utf-8")
            else:
                commands = [command for command in _commands(code) if not matches(skip, command)]
                self._shell({c: [*matches(background, c).values()] for c in commands})
            for hook in checks.values():
                hook()
        assert not unused, f"{page} has no snippet with {sorted(unused)}"

    def wait_for(self, marker, pattern):
        """Wait until the background command with this marker has printed the pattern."""
        [command] = (command for command in self._background if marker in command)
        self._wait_for(command, pattern)

    def stop(self):
        """End the background commands, and close the Python blocks' publishers and subscribers."""
        while self._background:
            command, child = self._background.popitem()
            child.stop()
            self.outputs[command] = child.log_tail(10_000)
        for value in self.names.values():
            if isinstance(value, Publisher | Subscriber):
                value.close()

    def _on_loopback(self, code):
        return _BROKER_URL.sub(self._broker_url, code)

    def _python(self, page, lines_above, code):
        compiled = compile("\n" * lines_above + self._on_loopback(code), str(page), "exec")
        with suppress(Enough):
            exec(compiled, self.names)

    def _shell(self, patterns_by_command):
        for command, patterns in patterns_by_command.items():
            if patterns:
                self._background[command] = self._start("exec env " + command.rstrip("& "))
            else:
                self._run_to_end(command)
        for command, patterns in patterns_by_command.items():
            for pattern in patterns:
                self._wait_for(command, pattern)

    def _wait_for(self, command, pattern):
        child = self._background[command]
        try:
            wait_until(
                lambda: re.search(pattern, child.log_tail(10_000)) or child.exit_code is not None,
                _TIMEOUT_S,
            )
        finally:
            output = child.log_tail(10_000)
            assert re.search(pattern, output) and not child.exit_code, f"{command}\n{output}"

    def _run_to_end(self, command):
        state = Path(self._scratch, "environment")
        with self._start(f"{command}\nenv -0 > {shlex.quote(str(state))}") as child:
            wait_until(lambda: child.exit_code is not None, _TIMEOUT_S)
        self.outputs[command] = child.log_tail(10_000)
        assert child.exit_code == 0, f"{command}\n{self.outputs[command]}"
        self._env = dict(entry.split("=", 1) for entry in state.read_text().split("\0")[:-1])

    def _start(self, script):
        script = f"cd {shlex.quote(self._env['PWD'])}\n{self._on_loopback(script)}"
        log = Path(tempfile.mkdtemp(dir=self._scratch), "log")
        return Child(["bash", "-e", "-o", "pipefail", "-c", script], log, env=self._env)


def _commands(code):
    """Bash says where a command ends, so loops and here-documents stay whole."""
    lines = []
    for line in code.splitlines():
        if not lines and line.strip()[:1] in ("", "#"):
            continue
        lines.append(line)
        command = "\n".join(lines)
        check = subprocess.run(["bash", "-n"], input=command, capture_output=True, text=True)
        if not (line.endswith("\\") or check.returncode or check.stderr):
            yield command
            lines = []
    assert not lines, f"an unfinished command: {lines}"
