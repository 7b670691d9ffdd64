"""Fuzzes one parser with atheris: `python -m fuzz TARGET [libFuzzer options]`."""

import argparse
import operator
import resource
import sys
from functools import cache
from pathlib import Path

import numpy as np

MEMORY_CAP_MIB = 1024
_ADDRESS_SPACE_MIB = 2048  # also counts pages that are never touched
_COMPARISONS = operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge


def _without_arrays(trace_comparison):
    """atheris 3.0 never frees the result of a comparison, and that of arrays is an array."""

    def compare(left, right, operation, *rest):
        if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
            return _COMPARISONS[operation](left, right)
        return trace_comparison(left, right, operation, *rest)

    return compare


def main() -> None:
    try:
        import atheris
    except ImportError:
        sys.exit("fuzzing needs atheris; install it with: .venv/bin/pip install atheris")
    with atheris.instrument_imports(include=["edge_pulse"]):
        from fuzz.targets import TARGETS, run_one

    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__, allow_abbrev=False)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--out", type=Path, default=Path("runs/fuzz"), help="corpus and findings")
    args, options = parser.parse_known_args()

    corpus, scratch = args.out / args.target / "corpus", args.out / args.target / "scratch"
    for folder in (corpus, scratch):
        folder.mkdir(parents=True, exist_ok=True)
    target = TARGETS[args.target](scratch)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE_MIB * 2**20,) * 2)
    defaults = [
        f"-max_total_time={args.seconds}",
        f"-rss_limit_mb={MEMORY_CAP_MIB}",
        f"-artifact_prefix={corpus.parent}/",
        "-timeout=10",
        "-print_final_stats=1",
    ]
    replayed = [option for option in options if not option.startswith("-")]
    arguments = [sys.argv[0], *defaults, *options, *([] if replayed else [str(corpus)])]

    @cache
    def mend_tracing() -> None:
        atheris._trace_cmp = _without_arrays(atheris._trace_cmp)

    def test_one(data: bytes) -> None:
        mend_tracing()  # not before: Fuzz() installs the hook that this wraps
        run_one(target, data)

    atheris.Setup(arguments, test_one)
    atheris.Fuzz()


main()
