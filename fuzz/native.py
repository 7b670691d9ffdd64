"""Fuzzes the native codec under AddressSanitizer and UBSan: `CC=clang python -m fuzz.native`."""

import argparse
import subprocess
import sys
from pathlib import Path

from edge_pulse.codec import native
from edge_pulse.codec.c import build

_SANITIZE = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Tracing comparisons is slow, and of no use where inputs are recipes and edits.
_GUIDED = ["-DGUIDED", "-fsanitize=fuzzer", "-fno-sanitize-coverage=trace-cmp"]


def harness(folder: Path, variant: str, is_guided: bool) -> Path:
    """Build moves.c. Only clang has libFuzzer, which guides the inputs by their coverage."""
    guided = _GUIDED if is_guided else []
    program = folder / f"fuzz-{variant}"
    build.compile_to(program, variant, [*_SANITIZE, *guided, Path(__file__).with_name("moves.c")])
    return program


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each build")
    parser.add_argument("--out", type=Path, default=Path("runs/fuzz/native"))
    args = parser.parse_args()
    (corpus := args.out / "corpus").mkdir(parents=True, exist_ok=True)
    options = [f"-max_total_time={args.seconds}", f"-artifact_prefix={args.out}/"]
    options += ["-max_len=40", "-len_control=0"]  # or inputs stay too short to hold an edit
    options += ["-entropic_scale_per_exec_time=1", "-print_final_stats=1"]
    try:
        build.compile_all()
        programs = [harness(args.out, each.variant, is_guided=True) for each in native.builds()]
    except build.BuildError as error:
        sys.exit(f"{error}\nThe fuzzer needs clang with libFuzzer; set CC=clang.")
    return int(any(subprocess.call([program, *options, corpus]) for program in programs))


if __name__ == "__main__":
    sys.exit(main())
