import json
import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import zstandard

from edge_pulse.bundle.experience import decode_segment, encode_segment, require_segment_fits
from edge_pulse.bundle.exploration import Exploration, Lockstep, parse_exploration
from edge_pulse.errors import EdgePulseError, MessageError
from support.paths import GOLDEN_FILES
from support.segments import segment

HEADER_BYTES = 57


def as_lists(decoded):
    return {name: np.asarray(value).tolist() for name, value in vars(decoded).items()}


def test_the_golden_segment_is_read_and_written():
    golden = json.loads((GOLDEN_FILES / "experience-v1.json").read_text())
    data = bytes.fromhex(golden["hex"])
    assert as_lists(decode_segment(data)) == golden["segment"]
    written = encode_segment(segment(**golden["segment"]))
    assert written[:HEADER_BYTES] == data[:HEADER_BYTES]
    assert as_lists(decode_segment(written)) == golden["segment"]


def test_the_golden_exploration_is_read_and_written():
    text = (GOLDEN_FILES / "exploration-v1.json").read_bytes()
    asked = Exploration((0.368, 0.25), 512, Lockstep(seed=7, update=3))
    assert parse_exploration(b"\xef\xbb\xbf" + text) == asked
    assert asked.to_json() == text.strip()


@pytest.mark.parametrize(
    "change", [{"std": [0]}, {"segment_steps": 0}, {"format": 2}, {"colour": "pink"}]
)
def test_a_bad_exploration_is_refused(change):
    with pytest.raises(EdgePulseError, match=r"exploration\.json"):
        parse_exploration(json.dumps({"std": [1], "segment_steps": 1} | change).encode())


def test_a_long_segment_shrinks_and_keeps_every_bit():
    original = segment(steps=5000, sizes=(17, 6))
    data = encode_segment(original)
    assert as_lists(decode_segment(data)) == as_lists(original)
    assert len(data) < 0.9 * 5000 * 25 * 4


def test_damage_raises_nothing_but_message_error():
    data = encode_segment(segment(sizes=(3, 2)))
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x81]) + data[at + 1 :]):
            with suppress(MessageError):
                assert len(decode_segment(damaged)) == 8
    with pytest.raises(MessageError, match="ends of episodes"):
        decode_segment(encode_segment(segment(truncated=np.arange(8) == 3)))


def test_a_bomb_is_refused_without_being_unpacked():
    header = encode_segment(segment())[:HEADER_BYTES]
    bomb = zstandard.compress(bytes(2**26), 1)
    boasting = header[:37] + struct.pack("<5I", 2**16, 1, 0, 2**31, 1)
    tracemalloc.start()
    for data, reason in ((header + bomb, "length"), (boasting + bomb, "more than")):
        with pytest.raises(MessageError, match=reason):
            decode_segment(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**22


def test_a_length_that_might_not_fit_an_upload_is_refused():
    require_segment_fits(2048, 376, 17)
    with pytest.raises(EdgePulseError, match="use at most 5091"):
        require_segment_fits(8192, 376, 17)
