"""The GPU path gives the host path's bits. CPU tensors are forced through it too."""

import logging

import numpy as np
import pytest

from edge_pulse import EdgePulseError, Publisher, encode_patch
from edge_pulse.bundle.precision import Precision
from edge_pulse.catalogue.releases import Releases
from edge_pulse.codec import TensorSet, gpu, to_array

torch = pytest.importorskip("torch")

SHAPE = (600, 500)
DTYPES = ["float32", "bfloat16", "float16", "float64", "int64", "uint8", "bool"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(gpu, "_DEVICE_TYPE", request.param)
    return request.param


@pytest.fixture
def copied(monkeypatch):
    """The bytes of each copy that the GPU path makes to the host."""
    sizes = []

    def counting(name, tensor):
        sizes.append(tensor.nbytes)
        return to_array(name, tensor)

    monkeypatch.setattr(gpu, "to_array", counting)
    return sizes


@pytest.fixture
def publisher(fleet, no_broker):
    with Publisher(fleet, no_broker) as opened:
        yield opened


def weights(device, dtype="float32", seed=0):
    values = np.random.default_rng(seed).uniform(2, 100, SHAPE)
    return torch.from_numpy(values).to(device, getattr(torch, dtype))


def arrays(tensors):
    return {name: to_array(name, tensor).copy() for name, tensor in tensors.items()}


def assert_publishes(publisher, tensors, precision=None):
    publisher.publish(tensors)
    expected = (precision or Precision("exact")).prepare(arrays(tensors))
    assert TensorSet(publisher.latest.weights) == TensorSet(expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_encode_patch_copies_only_the_changes(device, copied, dtype, is_transposed):
    old = weights(device, dtype)
    new = old.clone()
    new[::50, 3] = 0
    if old.is_floating_point():
        old[0, :2], new[0, :2] = torch.tensor([0.0, np.nan]), torch.tensor([-0.0, np.nan])
    old, new = ({"w": tensor.T if is_transposed else tensor} for tensor in (old, new))
    assert encode_patch(old, new) == encode_patch(arrays(old), arrays(new))
    assert 0 < sum(copied) < 300


def test_encode_patch_copies_whole_what_is_dense_new_or_reshaped(device, copied):
    old = dict.fromkeys(["dense", "turned", "cast", "frozen"], weights(device))
    new = {
        "dense": weights(device, seed=1),
        "turned": weights(device).reshape(SHAPE[::-1]),
        "cast": weights(device).view(torch.int32),
        "frozen": torch.nn.Parameter(weights(device)),
        "added": weights(device, seed=2),
    }
    assert encode_patch(old, new) == encode_patch(arrays(old), arrays(new))
    assert copied == [new["dense"].nbytes] * 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("precision", ["exact", "bf16", "fp16"])
def test_publishing_matches_the_host(device, copied, fleet, no_broker, dtype, precision):
    model = {name: weights(device, dtype) for name in ("w", "obs_mean", "kept")}
    # Ties, a near tie that rounding twice gets wrong, subnormals and -0.
    awkward = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 2**-11 + 2**-40, 1e-7, 1e-40, -0.0]
    rules = Precision(precision, keep_exact="kept")
    with Publisher(fleet, no_broker, precision=precision, keep_exact="kept") as publisher:
        assert_publishes(publisher, model, rules)
        copied.clear()
        for row in range(2):
            for tensor in model.values():
                tensor[row, :8] = torch.tensor([*awkward, 0], dtype=torch.float64)
            assert_publishes(publisher, model, rules)
    assert 0 < sum(copied) < 1000


def test_steps_that_rounding_hides_are_not_copied(device, copied, fleet, no_broker):
    model = {"w": weights(device)}
    with Publisher(fleet, no_broker, precision="bf16") as publisher:
        publisher.publish(model)
        copied.clear()
        model["w"] += 1e-4
        assert_publishes(publisher, model, Precision("bf16"))
    assert 0 < sum(copied) < model["w"].nbytes / 100


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e6, "too large for fp16")]
)
def test_bad_values_are_refused_and_leave_no_trace(device, fleet, no_broker, value, message):
    model = {"a": weights(device), "b": weights(device, seed=1)}
    with Publisher(fleet, no_broker, precision="fp16") as publisher:
        publisher.publish(model)
        model["a"][1, 1], model["b"][2, 2] = 1, value
        with pytest.raises(EdgePulseError, match=f"'b'.*{message}"):
            publisher.publish(model)
        model["b"][2, 2] = 1
        assert_publishes(publisher, model, Precision("fp16"))
        assert publisher.latest.version == 2


def test_a_deliberate_infinity_is_published(device, fleet, no_broker):
    model = {"mask": weights(device)}
    rules = Precision("exact", allow_infinite="mask")
    with Publisher(fleet, no_broker, allow_infinite="mask") as publisher:
        for value in (1, -np.inf, 0):
            model["mask"][0, 0] = value
            assert_publishes(publisher, model, rules)


def test_another_publishers_release_does_not_leak_in(device, publisher, fleet, no_broker):
    model = {"w": weights(device)}
    with Publisher(fleet, no_broker) as other:
        for row in range(2):
            assert_publishes(publisher, model)
            other.publish({"w": weights(device, seed=1)})
            model["w"][0, 0] = row
        assert_publishes(publisher, model)


def test_a_publish_that_fails_in_the_store_is_made_up_for(device, publisher, monkeypatch):
    def full_disk(*_):
        raise EdgePulseError("the disk is full")

    model = {"w": weights(device)}
    publisher.publish(model)
    model["w"][0, 0] = 1
    with monkeypatch.context() as patched, pytest.raises(EdgePulseError, match="full"):
        patched.setattr(Releases, "add", full_disk)
        publisher.publish(model)
    assert_publishes(publisher, model)


def test_a_full_gpu_falls_back_to_whole_copies(device, publisher, copied, monkeypatch, caplog):
    def no_memory(*_):
        raise torch.cuda.OutOfMemoryError

    old, model = {"w": weights(device)}, {"w": weights(device)}
    publisher.publish(model)
    copied.clear()
    model["w"][0, 0] = 1
    with monkeypatch.context() as patched, caplog.at_level(logging.WARNING):
        patched.setattr(torch.Tensor, "nonzero", no_memory)
        assert_publishes(publisher, model)
        assert encode_patch(old, model) == encode_patch(arrays(old), arrays(model))
    assert "out of memory" in caplog.text
    model["w"][0, 1] = 1
    assert_publishes(publisher, model)
    assert not copied


def test_the_gpu_copy_can_be_declined(device, copied, fleet, no_broker):
    with Publisher(fleet, no_broker, keep_gpu_copy=False) as publisher:
        assert_publishes(publisher, {"w": weights(device)})
    assert not copied


@needs_cuda
def test_one_copy_is_kept_on_the_gpu_until_closing(publisher):
    model = {"w": weights("cuda")}
    before = torch.cuda.memory_allocated()
    for row in range(3):
        model["w"][row, 0] = 1
        publisher.publish(model)
    assert 1 <= (torch.cuda.memory_allocated() - before) / model["w"].nbytes < 2
    publisher.close()
    assert torch.cuda.memory_allocated() == before
