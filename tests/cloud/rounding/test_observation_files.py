import numpy as np
import pytest

from edge_pulse import EdgePulseError
from edge_pulse.budget.samples import LEAST_OBSERVATIONS
from edge_pulse_cloud.rounding import observations
from edge_pulse_cloud.rounding.observations import Sample, read_sample


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_it_asks_for_as_many_as_the_budget_does():
    assert observations.LEAST_OBSERVATIONS == LEAST_OBSERVATIONS


def test_a_file_is_told_by_its_content(tmp_path):
    rows = counting(64, 3)
    np.save(tmp_path / "a.npy", np.asfortranarray(rows, np.float64))
    np.savez_compressed(tmp_path / "b.npz", observations=rows, notes=np.array([{}]))
    for path in tmp_path / "a.npy", (tmp_path / "b.npz").rename(tmp_path / "sé en.NPY"):
        np.testing.assert_array_equal(read_sample(path).arranged((3,), False), rows, strict=True)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda file: np.save(file, np.array([[{}]])), "never unpickled.*np.save"),
        (lambda file: np.savez(file, obs=counting(64, 3)), "no array named observations"),
        (lambda file: np.save(file, counting(64)), r"shape \(64,\)"),
        (lambda file: np.save(file, [[0], [1e300]]), "row 1 .* NaN or an infinity"),
        (lambda file: np.save(file, counting(63, 3)), "63 usable .* 64 are needed"),
        (lambda file: np.save(file, [counting(3)] * 64), "one observation many times"),
        (lambda file: np.save(file, counting(64, 4)), "rows of 3 values"),
        (lambda file: np.save(file, counting(999, 3)), "over 5000 bytes"),
        (lambda file: np.savez_compressed(file, observations=np.ones((999, 3))), "inflates"),
        (lambda file: np.save(file, counting(64, 3)) or file.truncate(500), "damaged"),
        (lambda file: file.write(b"1,2,3\r\n"), "neither an npy nor an npz"),
    ],
)
def test_a_bad_file_is_explained(save, message, tmp_path, monkeypatch):
    monkeypatch.setattr(observations, "MAX_FILE_BYTES", 5000)
    with (tmp_path / "seen").open("wb") as file:
        save(file)
    with pytest.raises(EdgePulseError, match=message) as raised:
        read_sample(tmp_path / "seen").arranged((3,), False)
    assert "--files" not in str(raised.value)


@pytest.mark.parametrize(
    ("runs", "shape"),
    [
        ([(64, 3)], (8, 8, 3)),
        ([(10_000, 3)], (19, 512, 3)),
        ([(5, 40, 3)], (5, 40, 3)),
        ([(2, 400, 3)], (8, 100, 3)),
        ([(3, 3), (32, 3), (32, 3), (70, 3)], (6, 17, 3)),
    ],
)
def test_sequences_are_consecutive_steps_of_one_run(runs, shape):
    sample = Sample(lambda _: [counting(*run) for run in runs], None)
    sequences = sample.arranged((3,), is_recurrent=True)
    assert sequences.shape == shape
    assert (np.diff(sequences, axis=1) == 3).all()
    assert sample.arranged((3,), False).size == sum(map(np.prod, runs))


@pytest.mark.parametrize("given", [(64, 6), (64, 2, 3), (4, 16, 2, 3), (4, 16, 6)])
def test_rows_take_the_shape_of_the_models_input(given):
    sample = Sample(lambda _: [counting(*given)], None)
    assert sample.arranged((2, 3), False).shape == (64, 2, 3)
