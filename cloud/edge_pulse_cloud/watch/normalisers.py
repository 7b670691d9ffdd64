"""Holds a Stable-Baselines3 zip back for its own VecNormalize file, which is written after it."""

from contextlib import suppress
from pathlib import Path

from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints import IncompleteError, ReadOptions
from edge_pulse_cloud.checkpoints.options import NO_NORMALIZER
from edge_pulse_cloud.checkpoints.vec_normalize import find_normaliser

_MOST_EARLY_MS = 2000  # some scripts save the normaliser first


def companions_of(path: Path, options: ReadOptions) -> list[Path]:
    """The files saved along with `path`. A replay buffer may come before the normaliser."""
    if path.suffix.lower() != ".zip" or options.files:
        return []
    companions = [other for other in path.parent.glob("*.pkl") if _is_of_same_step(path, other)]
    with suppress(EdgePulseError):  # reading the zip reports it
        if normaliser := _normaliser_of(path, options):
            companions.append(normaliser)
    return companions


def require_fresh_normaliser(path: Path, options: ReadOptions, published_ms: int) -> None:
    """Raise unless the normaliser was saved with `path`, and not with a checkpoint before it."""
    normaliser = _normaliser_of(path, options)
    if normaliser is None or _is_of_same_step(path, normaliser):
        return
    if not normaliser.parent.resolve().is_relative_to(path.parent.resolve()):
        return  # no part of this job, so it is meant to stay as it is
    zip_ms, normaliser_ms = (file.stat().st_mtime_ns // 10**6 for file in (path, normaliser))
    early_ms = zip_ms - normaliser_ms
    is_the_last_ones = published_ms < zip_ms and abs(normaliser_ms - published_ms) < early_ms
    if early_ms > _MOST_EARLY_MS or is_the_last_ones:
        raise IncompleteError(
            f"{normaliser} is older than it; save the normaliser with each checkpoint or, if its "
            "statistics are frozen, pass a copy outside this folder as --normalizer"
        )


def _normaliser_of(path: Path, options: ReadOptions) -> Path | None:
    if options.normalizer == NO_NORMALIZER:
        return None
    return Path(options.normalizer).expanduser() if options.normalizer else find_normaliser(path)


def _is_of_same_step(path: Path, other: Path) -> bool:
    """As CheckpointCallback names them: PREFIX_N_steps.zip and PREFIX_KIND_N_steps.pkl."""
    ending = path.stem.split("_")[-2:]
    return ending[-1] == "steps" and other.stem.split("_")[-2:] == ending
