from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import deserialize

from edge_pulse import EdgePulseError, Publisher, Release, Subscriber, check_release, load_into
from edge_pulse.bundle.floats import all_finite, has_nan
from edge_pulse.bundle.precision import Precision
from edge_pulse_device.external.current_folder import CurrentFolder

KINDS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
CODES = ["F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"]


def every_value(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def holder(**tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


@pytest.mark.parametrize("name", [*KINDS, "float8_e8m0fnu", "bfloat16", "float16"])
def test_nan_and_infinity_are_found_by_their_bits(name):
    values = every_value(name)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float32)
    assert all_finite(values[np.isfinite(wide)]) and not has_nan(values[~np.isnan(wide)])
    assert all(has_nan(value) for value in values[np.isnan(wide)].reshape(-1, 1))
    assert not any(all_finite(value) for value in values[~np.isfinite(wide)].reshape(-1, 1))


@pytest.mark.parametrize("name", KINDS)
def test_float8_is_never_widened_and_its_nan_is_refused(name):
    good, bad = (torch.tensor([1, x]).to(getattr(torch, name)) for x in (2, np.nan))
    assert Precision("bf16").prepare({"w": good})["w"].dtype.name == name
    with pytest.raises(EdgePulseError, match="NaN"):
        Precision("exact").prepare({"w": bad})
    with pytest.raises(EdgePulseError, match="NaN"):
        check_release(Release(1, "", {"w": every_value(name)}, {}, {}))


def test_float8_reaches_a_module_and_the_current_folder(fleet, enroll, broker, tmp_path):
    values = torch.tensor([0.5, -3, 224])
    weights = {name: values.to(getattr(torch, name)) for name in KINDS}
    with Publisher(fleet, broker.url) as publisher, Subscriber(enroll("r"), broker.url) as robot:
        publisher.publish(weights)
        release = robot.wait(timeout=60)
    for dtype in (None, torch.float32):
        module = holder(**{k: torch.zeros(3).to(dtype or v.dtype) for k, v in weights.items()})
        load_into(module, release)
        assert all(torch.equal(each.float(), values) for each in module.buffers())
    with closing(CurrentFolder(tmp_path / "current")) as folder:
        written = (folder.write(release) / "model.safetensors").read_bytes()
    found = {name: (t["dtype"], bytes(t["data"])) for name, t in deserialize(written)}
    assert [found[name] for name in KINDS] == [
        (code, release.weights[name].tobytes()) for name, code in zip(KINDS, CODES, strict=True)
    ]


@pytest.mark.parametrize("name", KINDS)
def test_a_weight_does_not_overflow_into_float8(name):
    module = holder(w=torch.zeros(1).to(getattr(torch, name)))
    most = torch.finfo(module.w.dtype).max
    load_into(module, Release(1, "", {"w": np.float32([-1.01 * most])}, {}, {}))
    with pytest.raises(EdgePulseError, match="too large"):
        load_into(module, Release(1, "", {"w": np.float32([1.2 * most])}, {}, {}))
    assert module.w.float().item() == -most
