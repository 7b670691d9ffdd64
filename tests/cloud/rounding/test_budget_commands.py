"""`publish`, `watch` and `estimate` under an action budget, judged by a device's runtime."""

import json
import logging
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

from edge_pulse import Gates, Publisher, Release, Subscriber, check_release
from edge_pulse.budget import ActionBudget, trial
from edge_pulse.catalogue.observations import RunWriter
from edge_pulse.cli.main import main
from edge_pulse.disk import FileLock
from edge_pulse.errors import StoreError
from edge_pulse.keys.folders import load_fleet, recorded_device
from edge_pulse.protocol.runs import encode_run
from edge_pulse.subscribing import sampler
from edge_pulse_cloud.checkpoints import Checkpoint, ReadOptions, read_checkpoint
from edge_pulse_cloud.rounding import channel_budget
from edge_pulse_cloud.rounding.channel_budget import ChannelBudget
from edge_pulse_cloud.rounding.checkpoint_budget import CheckpointBudget
from edge_pulse_cloud.rounding.observations import read_sample
from edge_pulse_device.policies import load_policy
from support import onnx_models
from support.events import events_in
from support.paths import GOLDEN_FILES
from support.watching import job_in

ERROR = 0.01
ELU = ReadOptions(activation="elu")
UNSEEN = np.random.default_rng(1).normal(size=(4, 32, 8)).astype(np.float32)


def tensors_at(step, cell="", width=48):
    """An rsl_rl actor whose every weight drifts, as does its normaliser."""
    shapes = {"actor.0.weight": (width, 16 if cell else 8), "actor.0.bias": (width,)}
    shapes |= {"actor.2.weight": (width, width), "actor.2.bias": (width,)}
    shapes |= {"actor.4.weight": (2, width), "actor.4.bias": (2,)}
    shapes |= {f"actor_obs_normalizer.{name}": (1, 8) for name in ("_mean", "_std")}
    if rows := {"lstm": 64, "gru": 48}.get(cell):
        parts = {"weight_ih": (rows, 8), "weight_hh": (rows, 16), "bias_ih": rows, "bias_hh": rows}
        shapes |= {f"memory_a.rnn.{name}_l0": shape for name, shape in parts.items()}
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.normal(0, 0.2, shape) + step * rng.normal(0, 3e-4, shape) + name.endswith("_std")
        for name, shape in shapes.items()
    }
    return {name: array.astype(np.float32) for name, array in tensors.items()}


def as_onnx(tensors):
    from onnx.helper import make_node

    nodes, x = [], "obs"
    for n in (0, 2, 4):
        inputs = [x, f"actor.{n}.weight", f"actor.{n}.bias"]
        nodes.append(make_node("Gemm", inputs, ["actions" if n == 4 else f"y{n}"], transB=1))
        nodes += [make_node("Elu", [f"y{n}"], [x := f"x{n}"])] if n < 4 else []
    weights = [onnx_models.tensor(n, array) for n, array in tensors.items() if "actor." in n]
    ends = [onnx_models.value("obs", 1, 8)], [onnx_models.value("actions", 1, 2)]
    return onnx_models.model(nodes, *ends, weights)


@pytest.fixture(autouse=True)
def few_gradients(monkeypatch):
    """They take most of a release's time, and fewer cost only bytes."""
    monkeypatch.setattr(trial, "_PROBES", 4)


@pytest.fixture
def saved(tmp_path):
    def save(step, kind="", **more):
        (folder := tmp_path / "job").mkdir(exist_ok=True)
        if kind == "onnx":
            (path := folder / "policy.onnx").write_bytes(as_onnx(tensors_at(step)))
            return path
        state = {n: torch.tensor(array) for n, array in tensors_at(step, kind, **more).items()}
        state["std"] = torch.ones(2)
        torch.save({"model_state_dict": state, "iter": step}, path := folder / f"model_{step}.pt")
        return path

    return save


@pytest.fixture
def seen(tmp_path):
    np.save(tmp_path / "seen.npy", np.random.default_rng(0).normal(size=(16, 16, 8)))
    return tmp_path / "seen.npy"


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        code, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert code == status, printed
        return printed.err if status else printed.out

    return run


@pytest.fixture
def publish(command, fleet, no_broker, seen):
    def run(path, *more, error=ERROR, observations=seen, status=0):
        more += ("--activation", "elu") if path.suffix == ".pt" else ()
        more += ("--action-error", error) if error else ()
        more += ("--observations", observations) if error and observations else ()
        place = "--fleet", fleet, "--broker", no_broker, "--wait", 0
        return command("publish", path, *place, *more, status=status)

    return run


@pytest.fixture
def latest(fleet, no_broker):
    def release():
        with Publisher(fleet, no_broker) as publisher:
            return publisher.latest

    return release


@pytest.fixture
def upload(fleet, enroll):
    def stored(*arrays):
        enroll("sharer")
        device, writer = (
            recorded_device(fleet, load_fleet(fleet), "sharer"),
            RunWriter(fleet, "default"),
        )
        runs = [run for rows in arrays for run in np.split(rows, len(rows) // 32)]
        for number, run in enumerate(runs):
            writer.add(device, bytes([number]), encode_run(run))

    return stored


def bytes_in(output):
    return int(re.search(r"published version .*: ([\d,]+) bytes", output)[1].replace(",", ""))


def actions_of(release):
    policy = load_policy(release)
    return np.array([policy.reset() or list(map(policy, episode)) for episode in UNSEEN])


def exact(path):
    checkpoint = read_checkpoint(path, ELU if path.suffix == ".pt" else ReadOptions(files=True))
    return Release(0, "", checkpoint.weights, checkpoint.files, {})


def error_of(release, path):
    return np.sqrt(np.mean((actions_of(release) - actions_of(exact(path))) ** 2))


@pytest.mark.parametrize("kind", ["", "lstm", "onnx"])
def test_separate_commands_make_small_patches_within_the_budget(
    kind, saved, publish, latest, command, fleet
):
    sizes, errors, recorded = [], [], []
    for step in range(3):
        sizes.append(bytes_in(publish(path := saved(step, kind))))
        errors.append(error_of(release := latest(), path))
        recorded.append(release.metadata["action_error"])
    publish(saved(3, kind), *["--files"] * (kind == "onnx"), error=None)
    exact_bytes = bytes_in(publish(saved(4, kind), *["--files"] * (kind == "onnx"), error=None))
    assert max(sizes[1:]) < exact_bytes / 5
    assert 0 < np.mean(errors) < 1.25 * ERROR  # on states that the budget never saw
    assert max(recorded) <= ERROR
    history = json.loads(command("history", "--fleet", fleet, "--json"))["releases"]
    assert [each["action_error"] for each in history] == [None, None, *recorded[::-1]]
    assert re.search(rf"ACTION ERROR(?s:.*) {recorded[0]}\s", command("history", "--fleet", fleet))


def test_no_release_borrows_from_the_margin_of_earlier_ones(saved, seen):
    budget, sample, progress = CheckpointBudget(ERROR), read_sample(seen), None
    for step in 0, 0, 0, *range(20, 200, 20):
        rounded = budget.round(read_checkpoint(saved(step), ELU), sample, progress)
        progress = rounded.progress
        assert 0 < rounded.error <= ERROR


def test_the_library_records_the_error_unless_it_would_be_untrue(fleet, no_broker, command):
    torch.manual_seed(0)
    budget = ActionBudget(ERROR)
    weights = budget(torch.nn.Linear(8, 2), torch.randn(64, 8))
    with Publisher(fleet, no_broker) as publisher:
        for metadata in None, {"action_error": 0.5}, {"action_error": "my own words"}:
            publisher.publish(weights, metadata=metadata)
    with Publisher(fleet, no_broker, precision="bf16") as publisher:
        publisher.publish(weights)
    history = json.loads(command("history", "--fleet", fleet, "--json"))["releases"]
    measured = pytest.approx(budget.error, rel=0.01)
    assert [each["action_error"] for each in history] == [None, None, 0.5, measured]


@pytest.mark.parametrize("kind", ["gru", "onnx"])
def test_probes_are_checked_and_then_follow_the_rounded_weights(
    kind, saved, publish, latest, tmp_path
):
    path, probes = saved(0, kind), tmp_path / "probes.npz"
    actions = actions_of(exact(path))[0]
    np.savez(probes, observations=UNSEEN[0], actions=actions)
    publish(path, "--probes", probes, "--robot-id", "hyq")
    check_release(release := latest(), policy=load_policy(release))
    assert b'"robot":"hyq"' in release.files["gates.json"]
    assert b'"observations"' in release.files["gates.json"]
    np.savez(probes, observations=UNSEEN[0], actions=actions + 0.005)
    assert "fails its probes before rounding" in publish(path, "--probes", probes, status=1)


def test_a_folder_keeps_its_other_files_and_gets_new_probes(saved, publish, latest):
    path = saved(0, "onnx")
    gates = Gates(observations=UNSEEN[0], actions=actions_of(exact(path))[0])
    (path.parent / "gates.json").write_bytes(gates.to_json())
    (path.parent / "deploy.yaml").write_bytes(b"kp: 20\r\n")
    publish(path.parent, "--files")
    check_release(release := latest(), policy=load_policy(release))
    assert release.files["deploy.yaml"] == b"kp: 20\r\n"
    assert release.files["policy.onnx"] != path.read_bytes()


def test_what_is_kept_exact_is_named_when_the_saving_is_poor(saved, publish, latest):
    for step in range(2):
        output = publish(saved(step), "--keep-exact", "actor.2.w*", "--include", "std")
    assert re.search(r"cost most:\n  actor.2.weight: about [\d,]+ bytes, .*exact", output)
    weights, tensors = latest().weights, tensors_at(1)
    assert (weights["std"] == 1).all()
    for name in "actor.2.weight", "actor_obs_normalizer._std", "actor.0.weight":
        assert np.array_equal(weights[name], tensors[name]) == (name != "actor.0.weight")


def test_a_dry_run_foretells_the_error_and_writes_nothing(saved, publish, command, fleet, seen):
    options = "--dry-run", "--activation", "elu", "--action-error", ERROR
    assert "--observations FILE" in command("publish", saved(0), *options, status=1)
    assert "action error is" in command("publish", saved(0), *options, "--observations", seen)
    publish(saved(0))
    before = {path: path.read_bytes() for path in fleet.glob("budgets/*/*")}
    [line] = re.findall("rounded: .*", publish(saved(1), "--dry-run"))
    assert before == {path: path.read_bytes() for path in fleet.glob("budgets/*/*")}
    assert line in publish(saved(1))


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_interrupted_publish_leaves_the_budget_in_step_with_the_channel(
    is_stored, saved, publish, latest, monkeypatch
):
    for step in [0, *[5] * is_stored, 6]:
        expected = publish(saved(step), "--channel", "undisturbed")
    publish(saved(0))
    store = Checkpoint.publish_to

    def interrupted(*arguments):
        if is_stored:
            store(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(Checkpoint, "publish_to", interrupted)
        publish(saved(5), status=130)
    assert publish(saved(6)).replace("'default'", "'undisturbed'") == expected


def test_other_releases_in_between_cost_only_one_patch(saved, publish, latest, command, fleet):
    first = bytes_in(publish(saved(0)))
    publish(saved(1))
    command("rollback", "--fleet", fleet)
    assert bytes_in(publish(saved(2))) < first / 3
    publish(saved(3), error=None)
    assert "did not make version" in publish(saved(4))
    assert bytes_in(publish(saved(5))) < first / 3
    assert error_of(latest(), saved(5)) < 2 * ERROR


@pytest.mark.parametrize("cause", ["was 0.01 before", "network has changed", "is damaged"])
def test_it_starts_afresh_and_says_why(cause, saved, publish, latest, fleet, caplog):
    publish(saved(0))
    if "damaged" in cause:
        data = bytearray((state := fleet / "budgets/default/state.pt").read_bytes())
        data[len(data) // 2] ^= 1
        state.write_bytes(data)
    error = 0.001 if "before" in cause else ERROR
    for step in 1, 2:
        publish(path := saved(step, width=32 if "network" in cause else 48), error=error)
        assert error_of(latest(), path) < 2 * error
    [restart] = events_in(caplog, "budget_restarted")
    assert cause in restart.getMessage()


def test_the_first_format_of_the_state_still_loads(saved, publish, fleet, caplog):
    (folder := fleet / "budgets/default").mkdir(parents=True)
    shutil.copy(GOLDEN_FILES / "channel-budget-v1.pt", folder / "state.pt")
    publish(saved(1, width=4))
    assert not events_in(caplog, "budget_restarted")


def test_two_publishers_take_turns(saved, fleet, no_broker, seen):
    def publish(checkpoint, **more):
        budget = ChannelBudget(CheckpointBudget(ERROR), read_sample(seen), fleet, "default")
        with Publisher(fleet, no_broker) as publisher:
            return budget.publish(publisher, checkpoint, **more).receipt

    checkpoints = [read_checkpoint(saved(step), ELU) for step in range(2)]
    with ThreadPoolExecutor() as threads:
        first, second = sorted(threads.map(publish, checkpoints), key=lambda each: each.version)
    assert second.patch_bytes < first.patch_bytes / 3
    with closing(FileLock(fleet / "budgets/default/lock")) as lock:
        assert lock.acquire()
        with pytest.raises(StoreError, match="another process is rounding"):
            publish(checkpoints[0], wait_s=0)


def test_refusals_name_their_remedy(saved, publish, latest, seen, tmp_path, monkeypatch):
    path = saved(0)
    message = publish(path, observations=None, status=1)
    assert "--observations FILE" in message
    assert "--share-observations" in message
    assert "--action-error too" in publish(path, "--observations", seen, error=None, status=1)
    assert "only an ONNX model" in publish(path.parent, "--files", status=1)
    message = publish(saved(0, "onnx"), "--keep-exact", "actor.1.*", status=1)
    assert "'actor.1.*' matches no tensor; choose among actor.0.bias, actor.0.weight" in message
    np.savez(tmp_path / "plain.npz", w=np.ones(3))
    assert "how to run them; export" in publish(tmp_path / "plain.npz", status=1)
    for misuse in ("--precision", "bf16"), ("--action-error", "1e200"):
        with pytest.raises(SystemExit):
            publish(path, *misuse)
    monkeypatch.setattr("edge_pulse.extras.find_spec", {"torch": True}.get)
    assert 'pip install ".[cloud,onnx]"' in publish(saved(0, "onnx"), status=1)
    monkeypatch.setattr("edge_pulse.extras.find_spec", {}.get)
    assert 'pip install ".[cloud]"' in publish(path, status=1)
    assert latest() is None


def test_the_commands_load_torch_only_for_a_budget(saved):
    code = (
        "import sys; from edge_pulse.cli.main import main; "
        "import edge_pulse_cloud.commands.watch, edge_pulse_cloud.commands.estimate; "
        "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    arguments = "publish", saved(0), "--activation", "elu", "--dry-run"
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, timeout=120)


def test_watch_is_exact_until_robots_have_uploaded(saved, upload, fleet, no_broker, seen, caplog):
    caplog.set_level(logging.INFO, "edge_pulse")
    budget = ChannelBudget(CheckpointBudget(ERROR), None, fleet, "default")
    with (
        Publisher(fleet, no_broker) as publisher,
        job_in(saved(0).parent, fleet, publisher, caplog) as job,
    ):
        assert job.watch(ELU, budget=budget).run() == ["model_0.pt"]
        assert "--share-observations" in job.said("budget_exact")[0]
        assert error_of(publisher.latest, job.folder / "model_0.pt") == 0
        upload(np.load(seen).reshape(-1, 8))
        for step in 1, 2:
            path = saved(step)
            assert job.run() == [path.name]
            assert 0 < error_of(publisher.latest, path) < 2 * ERROR
        assert job.watch(ELU, budget=budget).run() == []
    fields = [each.fields for each in events_in(caplog, "checkpoint_published")]
    assert [each["action_error"] is None for each in fields] == [True, False, False]
    assert fields[2]["bytes"] < fields[0]["bytes"] / 10


def test_publish_goes_by_the_uploads_that_fit_the_policy(saved, upload, publish, latest, seen):
    upload(np.load(seen).reshape(-1, 8), np.ones((64, 5)))
    assert "on the robots' observations" in publish(path := saved(0), observations=None)
    assert 0 < error_of(latest(), path) < 2 * ERROR


def test_publish_waits_for_the_runs_that_robots_have_kept(
    saved, command, fleet, enroll, broker, seen, monkeypatch
):
    monkeypatch.setattr(sampler, "EARLY_GAP_S", 0)
    monkeypatch.setattr(channel_budget, "UPLOAD_WAIT_S", 60)
    options = "--activation", "elu", "--fleet", fleet, "--broker", broker.url
    with Subscriber(enroll("r"), broker.url) as robot:
        command("publish", saved(0), *options, "--require", "all")
        for observation in np.load(seen).reshape(-1, 8):  # while no publisher is there to take them
            robot.share_observation(observation)
        output = command("publish", path := saved(1), *options, "--action-error", ERROR)
        assert "on the robots' observations" in output
        assert 0 < error_of(robot.wait(1, 60), path) < 2 * ERROR


def test_the_wait_for_robots_ends(saved, publish, monkeypatch, caplog):
    monkeypatch.setattr(channel_budget, "UPLOAD_WAIT_S", 0.01)
    publish(saved(0), error=None)
    assert "robots have uploaded 0 usable" in publish(saved(1), observations=None, status=1)
    assert len(events_in(caplog, "awaiting_observations")) == 1


def test_estimate_foretells_what_publish_does(saved, publish, command, seen):
    paths = [saved(step) for step in range(3)]
    arguments = "estimate", *paths, "--action-error", ERROR
    assert "--observations" in command(*arguments, status=1)
    arguments += ("--observations", seen)
    assert "which activation" in command(*arguments, status=1)
    arguments += ("--activation", "elu")
    assert re.search(r"budget \(rounded\)(?s:.*)Action error", command(*arguments))
    budget = json.loads(command(*arguments, "--json"))["precisions"]["budget"]
    outputs = [publish(path) for path in paths]
    for error, output in zip(budget["action_errors"], outputs, strict=True):
        assert f"action error is {error:g}" in output
    for update, output in zip(budget["updates"], outputs[1:], strict=True):
        assert 0 <= bytes_in(output) - update["bytes"]["edge_pulse"] < 200  # the metadata
