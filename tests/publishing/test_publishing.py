"""What a Publisher stores. No broker is running in any of these."""

import sqlite3
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
import torch

from edge_pulse import EdgePulseError, Publisher
from support.models import model, same_bits, trained


@pytest.fixture
def publisher(fleet, no_broker):
    with Publisher(fleet, no_broker) as opened:
        yield opened


def test_the_release_holds_the_values_at_the_call(fleet, no_broker):
    layer = torch.nn.BatchNorm1d(4)
    at_the_call = {name: value.numpy().copy() for name, value in layer.state_dict().items()}
    with Publisher(fleet, no_broker) as publisher:
        publisher.publish(layer.state_dict(), metadata={"step": np.int64(3)})
        for value in layer.state_dict().values():
            value += 1
        assert same_bits(publisher.latest.weights, at_the_call)
    with Publisher(fleet, no_broker) as reopened:
        assert same_bits(reopened.latest.weights, at_the_call)
        assert reopened.latest.metadata == {"step": 3}
        assert reopened.publish(layer.state_dict()).version == 2


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", ml_dtypes.bfloat16), ("FP16", "f2")])
def test_precision_rounds_weights_and_nothing_else(fleet, no_broker, precision, dtype):
    rounded = ["net.0.weight", "net.0.bias", "actor_mean.2.weight", "w", "norm1.weight"]
    exact = ["obs_mean", "obs_var", "bn.running_var", "obs_normalizer._std", "action_low", "mine"]
    values = np.float32([1.2345678, 300.001])
    weights = dict.fromkeys(rounded + exact, values) | {"steps": np.array(2**40 + 1)}
    with Publisher(fleet, no_broker, precision=precision, keep_exact=["mi*"]) as publisher:
        publisher.publish(weights)
        expected = weights | dict.fromkeys(rounded, values.astype(dtype))
        assert same_bits(publisher.latest.weights, expected)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", ml_dtypes.bfloat16])
def test_a_nan_is_refused_by_name(publisher, dtype):
    publisher.publish(model())
    with pytest.raises(EdgePulseError, match=r"'head\.bias' holds a NaN"):
        publisher.publish(model() | {"head.bias": np.array([1, np.nan], dtype)})
    assert publisher.latest.version == 1


def test_an_infinity_must_be_deliberate(fleet, no_broker):
    mask = np.float32([0, -np.inf])
    with Publisher(fleet, no_broker, precision="fp16", allow_infinite=["mask"]) as publisher:
        assert publisher.publish({"mask": mask}).version == 1
        with pytest.raises(EdgePulseError, match="allow_infinite"):
            publisher.publish({"weight": mask})
        with pytest.raises(EdgePulseError, match="too large for fp16"):
            publisher.publish({"mask": np.float32([1e6, np.inf])})
        with pytest.raises(EdgePulseError, match="NaN"):
            publisher.publish({"mask": np.float32([np.nan])})


@pytest.mark.parametrize(
    ("weights", "extras", "complaint"),
    [
        (torch.ones(2), {}, "mapping of names"),
        ({}, {}, "nothing to publish"),
        ({"w": "text"}, {}, "'w'"),
        ({1: np.ones(1)}, {}, "not text"),
        (model(), {"files": {"../x": b""}}, "relative path"),
        (model(), {"files": {"/etc/x": b""}}, "relative path"),
        (model(), {"files": ["x"]}, "map"),
        (model(), {"files": {"x": b"", "x/y": b""}}, "inside another"),
        (model(), {"files": {"x": "text"}}, "bytes"),
        (model(), {"metadata": {"x": object()}}, "JSON"),
        (model(), {"metadata": {"x": "y" * 70_000}}, "limit"),
    ],
)
def test_a_bad_release_is_explained_and_not_stored(publisher, weights, extras, complaint):
    with pytest.raises(EdgePulseError, match=complaint):
        publisher.publish(weights, **extras)
    assert publisher.latest is None


def test_the_digest_covers_files_and_metadata_but_not_the_version(publisher):
    variants = [{}, {"files": {"a": b"1"}}, {"files": {"a": b"2"}}, {"metadata": {"a": 1}}, {}]
    digests = [publisher.publish(model(), **variant).digest for variant in variants]
    assert len(set(digests)) == 4
    assert digests[0] == digests[-1]


def test_publishers_on_one_folder_share_one_line_of_versions(fleet, no_broker, publisher):
    with Publisher(fleet, no_broker) as second, Publisher(fleet, no_broker, "other") as other:
        receipts = [each.publish(model(seed=i)) for i, each in enumerate([publisher, second] * 2)]
        assert [receipt.version for receipt in receipts] == [1, 2, 3, 4]
        assert same_bits(publisher.latest.weights, model(seed=3))
        assert other.publish(model()).version == 1


@pytest.mark.parametrize("bound", [{"history": 4}, {"history_bytes": 60_000}])
def test_history_is_bounded(fleet, no_broker, bound):
    weights = model()
    with Publisher(fleet, no_broker, **bound) as publisher:
        for _ in range(60):
            publisher.publish(weights := trained(weights, share=1))
    with closing(sqlite3.connect(fleet / "catalogue.sqlite")) as database:
        assert database.execute("SELECT sum(length(data)) FROM blobs").fetchone()[0] < 65_000
    with Publisher(fleet, no_broker) as reopened:
        assert same_bits(reopened.latest.weights, weights)


def test_damaged_history_does_not_stop_new_releases(fleet, no_broker):
    with Publisher(fleet, no_broker) as publisher:
        publisher.publish(model())
    with closing(sqlite3.connect(fleet / "catalogue.sqlite")) as database, database:
        database.execute("UPDATE blobs SET data = substr(data, 1, 100)")
    with Publisher(fleet, no_broker) as publisher:
        with pytest.raises(EdgePulseError, match="damaged"):
            _ = publisher.latest
        assert publisher.publish(model(seed=1)).version == 2
    with Publisher(fleet, no_broker) as publisher:
        assert same_bits(publisher.latest.weights, model(seed=1))


def test_a_closed_publisher_says_so(publisher):
    publisher.close()
    with pytest.raises(EdgePulseError, match="closed"):
        publisher.publish(model())
