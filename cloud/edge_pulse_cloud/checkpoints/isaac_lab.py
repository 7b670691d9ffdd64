"""Reads the settings that Isaac Lab saves beside rsl_rl's checkpoints, in params/agent.yaml."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from edge_pulse.errors import EdgePulseError

_MAX_BYTES = 2**20


@dataclass(frozen=True)
class Settings:
    """Those that bear on the actions. None where the file does not say."""

    path: Path | None = None
    activation: str | None = None
    clip_actions: float | None = None
    is_normalised: bool | None = None
    model_class: str | None = None
    distribution_class: str | None = None


class _Loader(yaml.SafeLoader):  # type: ignore[misc,unused-ignore]
    """Isaac Lab writes tags such as !!python/tuple. Their values are skipped, and never built."""


_Loader.add_multi_constructor("", lambda _loader, tag, _node: (tag,))


def places_of_settings(checkpoint: Path) -> list[Path]:
    """Beside the checkpoint, or else beside the one that it links to."""
    return [path.parent / "params" / "agent.yaml" for path in (checkpoint, checkpoint.resolve())]


def read_settings(checkpoint: Path, sections: Sequence[str]) -> Settings:
    """The first of `sections` that names an activation describes the actor."""
    path = next((p for p in places_of_settings(checkpoint) if p.exists() or p.is_symlink()), None)
    if path is None:
        return Settings()
    top = _parsed(path)
    models = [_of_type(dict, top.get(section)) or {} for section in sections]
    model = next((model for model in models if _of_type(str, model.get("activation"))), top)
    distribution = _of_type(dict, model.get("distribution_cfg")) or {}
    flags = [model.get(f"{whose}obs_normalization") for whose in ("", "actor_", "student_")]
    flags.append(top.get("empirical_normalization"))
    return Settings(
        path,
        _of_type(str, model.get("activation")),
        _limit_in(top.get("clip_actions"), path),
        next((flag for flag in flags if isinstance(flag, bool)), None),
        None if model is top else _of_type(str, model.get("class_name")),
        _of_type(str, distribution.get("class_name")),
    )


def _parsed(path: Path) -> dict[Any, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES or not path.is_file():
            raise _unusable(path, f"is not a file of at most {_MAX_BYTES} bytes")
        if "\0" in (text := path.read_text(encoding="utf-8-sig")):
            raise UnicodeError  # UTF-16 without a BOM decodes
        top = yaml.load(text, _Loader)
    except UnicodeError:
        raise _unusable(path, "is not UTF-8 text", "save it as UTF-8") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise _unusable(path, f"is not valid YAML ({cause:.300})") from None
    if not isinstance(top, dict):
        raise _unusable(path, "holds no settings")
    return top


def _limit_in(value: object, path: Path) -> float | None:
    if value is None or value is False or value == {}:  # turned off, or left out
        return None
    try:
        limit = float(value if isinstance(value, str) else repr(value))  # 1e2 is text to PyYAML
    except ValueError:
        limit = math.nan
    if not limit > 0:
        raise _unusable(path, "has a clip_actions that is neither a positive number nor null")
    return limit if math.isfinite(limit) else None


def _of_type(kind: type, value: object) -> Any:
    """Isaac Lab writes {} for a setting that was left out."""
    return value if isinstance(value, kind) else None


def _unusable(path: Path, cause: str, remedy: str = "correct it") -> EdgePulseError:
    return EdgePulseError(
        f"{path} {cause}, and it may change the policy's actions; {remedy}, or move it away"
    )
