"""Compiles the C files in this folder. It needs only the standard library.

Run it as a script to compile in place, after a change to those files. `CC` names the compiler.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).parent
# A 64-bit kernel gives its own name to 32-bit programs too, as on Raspberry Pi OS.
MACHINE = platform.machine() + ("" if sys.maxsize > 2**32 else "_32")
# Fused multiplies would make processors disagree on a model's levels.
_FLAGS = "-std=gnu11 -O3 -ffp-contract=off -fvisibility=hidden -fPIC -Wall -Wextra".split()  # noqa: SIM905
_EXTRA_FLAGS = {"avx2": ["-mavx2", "-mbmi", "-mbmi2", "-mlzcnt", "-mpopcnt"]}


class BuildError(Exception):
    pass


def variants(machine: str) -> list[str]:
    """Return a processor family's builds. The first runs on all of it, and the last is fastest."""
    return {"x86_64": ["portable", "avx2"], "aarch64": ["neon"], "arm64": ["neon"]}.get(
        machine, ["portable"]
    )


def library(machine: str, variant: str) -> Path:
    """The name holds a hash of the sources, so that a stale build is never loaded."""
    sources = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]")))
    return FOLDER / f"{machine}-{variant}-{hashlib.sha256(sources).hexdigest()[:12]}.so"


def compile_to(target: Path, variant: str, arguments: Sequence[str | Path]) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, *_FLAGS, *_EXTRA_FLAGS.get(variant, []), *arguments, "-o", target]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"the C compiler {compiler[0]!r} cannot be run ({error})") from None
    if result.returncode:
        raise BuildError(f"the C compiler {compiler[0]!r} failed: {result.stderr[-2000:]}")


def compile_all(machine: str = MACHINE) -> list[Path]:
    wanted = {library(machine, variant): variant for variant in variants(machine)}
    for stale in set(FOLDER.glob(f"{machine}-*.so")) - wanted.keys():
        stale.unlink()
    for path, variant in wanted.items():
        if not path.exists():
            unfinished = path.with_suffix(f".{os.getpid()}.tmp")
            compile_to(unfinished, variant, ["-shared", FOLDER / "moves.c"])
            unfinished.replace(path)
    return list(wanted)


if __name__ == "__main__":
    try:
        compile_all(*sys.argv[1:])
    except BuildError as error:
        sys.exit(str(error))
