"""A segment of a robot's experience, and its form as an upload."""

import struct
from dataclasses import dataclass

import numpy as np
import zstandard
from numpy.typing import NDArray

from edge_pulse.bundle.exploration import MAX_SEGMENT_STEPS
from edge_pulse.errors import EdgePulseError, MessageError

SEGMENT_FORMAT = 1
MAX_SEGMENT_BYTES = 15 * 2**20  # before compression, so that any segment fits in an upload

_MAGIC = b"EPXP"
# Magic, format, digest; the numbers of steps, ends and returns; observation and action sizes.
_HEADER = struct.Struct("<4sB32s5I")
_TERMINATED, _TRUNCATED = 1, 2

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Segment:
    """Steps under one release, one per row. The last is always terminated or truncated."""

    digest: str  # a version may be a reissue, and this says of what
    observations: Floats
    actions: Floats  # as sampled, before clipping
    log_probs: Floats
    rewards: Floats
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]  # the next row, if any, does not follow from this one
    final_observations: Floats  # what followed each terminated or truncated step
    episode_returns: Floats  # of the episodes that ended here, wherever they began

    def __len__(self) -> int:
        return len(self.rewards)


def require_segment_fits(steps: int, observation_size: int, action_size: int) -> None:
    """Refuse a length that could be too large, which it is at most when every step is an end."""
    step_bytes = 4 * (2 * observation_size + action_size + 3) + 1
    most = min(MAX_SEGMENT_BYTES // step_bytes, MAX_SEGMENT_STEPS)
    if steps > most:
        raise EdgePulseError(
            f"a segment of {steps} steps is too large for one upload; use at most {most}"
        )


def encode_segment(segment: Segment) -> bytes:
    header = _HEADER.pack(
        _MAGIC,
        SEGMENT_FORMAT,
        bytes.fromhex(segment.digest),
        len(segment),
        len(segment.final_observations),
        len(segment.episode_returns),
        segment.observations.shape[1],
        segment.actions.shape[1],
    )
    columns = (
        segment.observations,
        segment.actions,
        segment.log_probs,
        segment.rewards,
        segment.final_observations,
        segment.episode_returns,
    )
    # Each sensor's values lie together, and so do the floats' exponents, which do compress.
    floats = np.concatenate([column.T.ravel() for column in columns]).astype("<f4")
    ends = np.where(segment.terminated, _TERMINATED, _TRUNCATED * segment.truncated)
    parts = [*floats.view(np.uint8).reshape(-1, 4).T, ends.astype(np.uint8)]
    stream, frame = zstandard.ZstdCompressor(level=3).compressobj(), b""
    for part in parts:
        frame += stream.compress(part.tobytes()) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return header + frame + stream.flush()


def decode_segment(data: bytes) -> Segment:
    """Check the structure, or raise MessageError. The values may still be anything."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise MessageError("it is not a segment of experience")
    _, found, digest, steps, ends, returns, observation_size, action_size = _HEADER.unpack_from(
        data
    )
    if found != SEGMENT_FORMAT:
        raise MessageError(
            f"it has format {found} and this edge-pulse reads {SEGMENT_FORMAT}; upgrade edge-pulse"
        )
    shapes = [
        (observation_size, steps),
        (action_size, steps),
        (1, steps),
        (1, steps),
        (observation_size, ends),
        (1, returns),
    ]
    counts = [width * rows for width, rows in shapes]
    float_bytes = 4 * sum(counts)
    if not (returns <= ends <= steps <= MAX_SEGMENT_STEPS and ends and all(counts[:2])):
        raise MessageError("its sizes contradict each other")
    if float_bytes + steps > MAX_SEGMENT_BYTES:
        raise MessageError(f"it would take more than {MAX_SEGMENT_BYTES} bytes")
    body = _decompressed(data[_HEADER.size :], float_bytes + steps)
    marks = body[float_bytes:]
    if marks.max() > _TRUNCATED or np.count_nonzero(marks) != ends or not marks[-1]:
        raise MessageError("its ends of episodes do not match its final observations")
    floats = body[:float_bytes].reshape(4, -1).T.copy().view("<f4").ravel()
    observations, actions, log_probs, rewards, finals, episode_returns = (
        part.reshape(shape).T.astype(np.float32, order="C")
        for part, shape in zip(np.split(floats, np.cumsum(counts[:-1])), shapes, strict=True)
    )
    return Segment(
        digest.hex(),
        observations,
        actions,
        log_probs.ravel(),
        rewards.ravel(),
        marks == _TERMINATED,
        marks == _TRUNCATED,
        finals,
        episode_returns.ravel(),
    )


def _decompressed(frame: bytes, size: int) -> NDArray[np.uint8]:
    body = np.empty(size, np.uint8)
    try:
        # Streaming into our own buffer means that no size in the frame is ever trusted.
        stream = zstandard.ZstdDecompressor(max_window_size=2**24).stream_reader(frame)
        fits = stream.readinto(body.data) == size and not stream.read(1)
    except zstandard.ZstdError as error:
        raise MessageError(f"it is damaged ({error})") from None
    if not fits:
        raise MessageError("its length does not match its sizes")
    return body
