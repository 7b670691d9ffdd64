import re
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from edge_pulse import EdgePulseError
from edge_pulse.cli.main import main
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_sims.bench import wire
from edge_pulse_sims.bench.folder import load
from edge_pulse_sims.bench.plan import MAX_ERROR, OURS, Plan
from edge_pulse_sims.bench.results import Point, Wire, Workload
from edge_pulse_sims.bench.stages import Stages
from edge_pulse_sims.bench.traces import Trace
from support.paths import ROOT

pytestmark = pytest.mark.skipif(
    not (shutil.which("zstd") and shutil.which("mosquitto")), reason="needs zstd and mosquitto"
)

TASK = "Hopper-v5"
TINY = Plan(
    skipped_updates=1,
    settling_updates=1,
    updates=4,
    episodes=3,
    rollout_steps=256,
    release_interval_s=0.01,
    model_warm_up_steps=1,
    model_steps=1,
)
PERFORMANCE_PAGE = ROOT / "docs/results/performance.md"


def save_tiny_language_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "the": 1, "for": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=3, n_embd=32, n_layer=1, n_head=1, n_positions=64)
    GPT2LMHeadModel(config).save_pretrained(folder)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The folder of a tiny run, its model's name, and its report."""
    folder, model = tmp_path_factory.mktemp("béné run"), str(tmp_path_factory.mktemp("model"))
    save_tiny_language_model(model)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield folder, model, Stages(TINY, folder).run([TASK], model)
    torch.set_num_threads(threads)


def test_the_report_has_every_workload_and_both_plots(finished):
    folder, model, report = finished
    report.write(folder / "report.md")
    text = (folder / "report.md").read_text(encoding="utf-8")
    for precision in ("exact", "bf16", "fp16", "budget 0.01"):
        assert f"### {TASK}, {precision}" in text
    assert f"### {model}, bf16" in text
    plots = re.findall(r"\((plots/.+?)\)", text)
    assert len(plots) == 2
    for plot in plots:
        assert TASK in "".join(ElementTree.parse(folder / plot).getroot().itertext())


def test_the_stages_agree_with_each_other(finished):
    folder = finished[0]
    points = load(folder / "tradeoff" / f"{TASK}.json", list[Point])
    link = load(folder / "wire" / f"{TASK}.json", Wire)
    exact, *_, budgeted = load(folder / "timing" / f"{TASK}.json", list[Workload])
    training, stale = points[:2]
    shipped = next(point for point in points if point.max_error == MAX_ERROR)

    assert training.bytes_per_update == exact.costs[OURS].patch_bytes
    assert shipped.bytes_per_update == budgeted.costs[OURS].patch_bytes
    assert training.worst_error == 0 < stale.mean_error < stale.worst_error
    assert stale.bytes_per_update < training.bytes_per_update / 3
    assert 0 < shipped.mean_error < 2 * MAX_ERROR
    assert len(shipped.returns) == TINY.episodes
    assert shipped.returns != training.returns
    # The link also carries metadata, a signature and headers, and never the first snapshot.
    assert shipped.bytes_per_update < link.patch_bytes < link.bytes_down
    assert link.bytes_down < exact.costs[OURS].patch_bytes / 10


def test_a_release_is_judged_on_the_rollout_that_follows_it(finished):
    trace = Trace(finished[0] / "traces" / f"{TASK}.npz")
    with Learner(PPOConfig(TASK, rollout_steps=TINY.rollout_steps), device="cpu") as learner:
        for _ in range(TINY.skipped_updates + 2):
            learner.update()
        observations = learner.collect().observations.flatten(0, 1)
        wanted = learner.actor(observations).detach()
        learner.actor.load_state_dict({k: torch.tensor(v) for k, v in trace.policies[0].items()})
        error = (learner.actor(observations).detach() - wanted).square().mean().sqrt()
    assert trace.action_error(1, trace.policies[0]) == pytest.approx(float(error), rel=1e-4)


def test_only_a_forgotten_stage_runs_again(finished, capsys):
    folder, model, _ = finished
    stages = Stages(TINY, folder)
    stages.forget(["wire"])
    stages.run([TASK], model)
    assert capsys.readouterr().err == f"measuring wire of {TASK}\n"


def test_a_folder_is_not_shared_between_settings(finished):
    with pytest.raises(EdgePulseError, match="another --out"):
        Stages(replace(TINY, seed=1), finished[0])


def test_updating_the_docs_changes_the_tables_and_keeps_the_prose(finished, tmp_path):
    def prose(text):
        return re.sub(r"(?s)<!-- bench: .*?<!-- end -->", "", text)

    page = Path(shutil.copy(PERFORMANCE_PAGE, tmp_path))
    before = page.read_text(encoding="utf-8")
    finished[2].update(page)
    after = page.read_text(encoding="utf-8")
    assert prose(after) == prose(before)
    assert "| Walker2d-v5" in before
    assert "| Walker2d-v5" not in after
    assert (tmp_path / "plots" / "bytes-error.svg").exists()


def test_another_learners_trace_is_replayed(tmp_path):
    random = np.random.default_rng(0)
    shapes = {"0.weight": (16, 4), "0.bias": (16,), "1.weight": (2, 16), "1.bias": (2,)}
    walks = {
        f"w/layers.{name}": random.normal(0, 0.1, (4, *shape)).cumsum(0).astype(np.float32)
        for name, shape in shapes.items()
    }
    ones = np.ones((4, 4), np.float32)
    arrays = walks | {"w/obs_mean": 0 * ones, "w/obs_var": ones, "activation": "ReLU"}
    path = tmp_path / "other.npz"
    np.savez(path, observations=random.normal(size=(4, 200, 4)).astype(np.float16), **arrays)

    link = wire.measure("other", Trace(path), TINY)

    assert link.dense_float32_bytes == 4 * (64 + 16 + 32 + 2 + 4 + 4)
    assert link.bytes_down > link.patch_bytes > 0
    with pytest.raises(EdgePulseError, match="at least 12 updates"):
        wire.measure("other", Trace(path), Plan())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trace", "notes.md"], "is not a trace"),
        (["--trace", "empty.npz"], "is not a trace"),
        (["--trace", "missing.npz"], "No such file"),
        (["--update", "notes.md"], "place marked"),
        (["--tasks", "Hoper"], "did you mean Hopper-v5"),
        (["--model", "./"], "cannot load the model"),
    ],
)
def test_bad_input_is_explained_before_any_training(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("notes.md").write_text("<!-- bench: Bytes per update -->\nprose")
    np.savez("empty.npz")
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not Path("runs/bench/traces").exists()
