import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save

from edge_pulse import EdgePulseError, Release
from edge_pulse.bundle.gates import MAX_PROBES, Gates, check_release, parse_gates
from support.onnx_models import counter
from support.paths import GOLDEN_FILES

GOLDEN = (GOLDEN_FILES / "gates-v1.json").read_bytes()


def release(gates=GOLDEN, weights=None, files=None):
    text = gates.to_json() if isinstance(gates, Gates) else gates
    return Release(1, "digest", weights or {}, {"gates.json": text, **(files or {})}, {})


def test_the_format_is_stable():
    observations = np.array([[0.1, 1 / 3], [3, -4]])
    assert Gates("go2", ["hip", "knee"], observations, 2 * observations, 0.01).to_json() == GOLDEN
    edited = b"\xef\xbb\xbf" + GOLDEN.replace(b",", b",\r\n")
    check_release(release(edited), robot=" Go2", joints=("HIP", "knee"), policy=lambda x: 2 * x)


def test_only_the_first_probes_are_kept_and_their_observations_are_exact():
    rows = np.random.default_rng(0).normal(size=(100, 7)).astype(np.float32)
    gates = parse_gates(Gates(observations=rows, actions=rows).to_json())
    np.testing.assert_array_equal(gates.observations, rows[:MAX_PROBES])


def test_a_name_without_a_revision_stands_for_all_of_them():
    check_release(release(Gates("Hopper-v3")), robot="hopper")
    check_release(release(Gates("Hopper")), robot="Hopper-v5")
    with pytest.raises(EdgePulseError, match="'arm-v1' and this one is 'arm-v2'"):
        check_release(release(Gates("arm-v1")), robot="arm-v2")


def test_what_one_side_leaves_out_is_not_compared():
    check_release(release())
    check_release(release(Gates()), robot="g1", joints=["knee"], policy=lambda _: 1 / 0)


@pytest.mark.parametrize(
    ("device", "reason"),
    [
        ({"robot": "go1"}, "'go2' and this one is 'go1'"),
        ({"joints": ["knee", "hip"]}, "joint 1 is 'hip' in the release and 'knee' on this robot"),
        ({"joints": ["hip"]}, "joint 2 is 'knee' in the release and absent on"),
        ({"policy": lambda x: 2 * np.maximum(x, 0)}, "probe 2, action 2 is 0 here and -8 in the"),
        ({"policy": lambda x: x * np.nan}, "is nan here"),
        ({"policy": lambda x: x[:1]}, "2 actions and the policy gives 1"),
    ],
)
def test_a_reason_names_both_sides(device, reason):
    with pytest.raises(EdgePulseError, match=reason):
        check_release(release(), **device)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_an_open_limit_passes_and_a_nan_never_does(dtype):
    limits = {"limit": np.full(200_000, np.inf, dtype)}
    check_release(release(weights=limits, files={"m.safetensors": save(limits)}))
    limits["limit"][-1] = np.nan
    with pytest.raises(EdgePulseError, match="'limit' holds a NaN"):
        check_release(release(weights=limits))
    with pytest.raises(EdgePulseError, match=r"in m\.safetensors holds a NaN"):
        check_release(release(files={"m.safetensors": save(limits)}))


def test_a_nan_inside_an_onnx_file_is_found():
    with pytest.raises(EdgePulseError, match=r"\(6,\) in policy\.onnx holds a NaN"):
        check_release(release(files={"policy.onnx": counter(np.nan)}))


@pytest.mark.parametrize(
    "text",
    [b"", b"\xff", b"{}", b'{"format":2}', b'{"format":1,"payload_kg":3}', GOLDEN[:-9] + b"]]}"],
)
def test_gates_that_cannot_be_read_are_not_skipped(text):
    with pytest.raises(EdgePulseError, match=r"cannot read gates\.json"):
        check_release(release(text))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"robot": 3}, "cannot name a robot"),
        ({"joints": "hip,knee"}, "give a list"),
        ({"tolerance": np.nan}, "tolerance is nan"),
        ({"observations": [[1]]}, "both or neither"),
        ({"observations": [[1], [2]], "actions": [[1]]}, "2 observations and 1 actions"),
        ({"observations": [[1]], "actions": [[np.inf]]}, "not all finite"),
    ],
)
def test_bad_gates_are_explained(arguments, message):
    with pytest.raises(EdgePulseError, match=message):
        Gates(**arguments)
