import re
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from edge_pulse.cli.main import main
from edge_pulse.names import escaped
from edge_pulse_sims.bench.folder import load, save
from edge_pulse_sims.bench.paper import seven_billion, sparsity, utilisation
from edge_pulse_sims.bench.paper.lockstep import WAYS, Outcome
from edge_pulse_sims.bench.paper.plan import ALGORITHMS, PAPER_RATE, ROBOT_RATE, PaperPlan
from edge_pulse_sims.bench.paper.sparsity import Run, Sparsity
from edge_pulse_sims.bench.paper.stages import PaperStages
from edge_pulse_sims.bench.plan import OURS
from edge_pulse_sims.bench.results import Cost, Usage, Workload
from support.paths import ROOT

needs_programs = pytest.mark.skipif(
    not (shutil.which("zstd") and shutil.which("mosquitto")), reason="needs zstd and mosquitto"
)

TINY = PaperPlan(
    task="Hopper-v5",
    episodes=2,
    rollout_steps=128,
    minibatch_size=64,
    epochs=1,
    width=8,
    other_widths=(),
    middle_rates=(),
    delays_rounds=(1,),
    warm_up_rounds=1,
    measured_rounds=1,
    learning_rounds=1,
    lockstep_rounds=2,
    robots=1,
    settling_rounds=1,
    replayed_rounds=1,
    publisher_warm_up_s=0,
    links_mbit_per_s=(100,),
    link_delay_s=0,
)
PAPER_PAGE = ROOT / "docs/results/paper.md"


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


# One test, since each worker that got a share of several would repeat the run.
@needs_programs
def test_a_tiny_run_fills_the_page_and_is_not_repeated(tmp_path, capsys):
    folder, page = tmp_path / "run", Path(shutil.copy(PAPER_PAGE, tmp_path))
    # One real lockstep run is enough here: the fleet-learning tests compare two.
    seeded = Outcome("another digest", patches=2, snapshots=1, reconnections=0)
    save(folder / "lockstep" / f"{escaped(WAYS[0])}.json", seeded)
    PaperStages(TINY, folder).run(None).update(page)

    text = page.read_text(encoding="utf-8")
    assert "The digests **differ**" in text
    assert "| SAC | 3e-5" not in text
    plots = re.findall(r"\((plots/.+?)\)", text)
    assert [ElementTree.parse(tmp_path / p).getroot().tag[-3:] for p in plots] == ["svg", "svg"]

    outcome = load(folder / "lockstep" / f"{escaped(WAYS[1])}.json", Outcome)
    assert outcome.patches == 0
    assert outcome.snapshots >= TINY.lockstep_rounds
    for algorithm in ALGORITHMS:
        fast, slow = (
            load(folder / "sparsity" / f"{Run(algorithm, 8, rate).name}.json", Sparsity)
            for rate in (ROBOT_RATE, PAPER_RATE)
        )
        assert fast.by_gap[1].compared == TINY.steps_per_round * fast.weights
        assert fast.per_round.percent("BF16") < slow.per_round.percent("BF16")

    start = folder / "traces" / "PPO-8.pt"
    fresh, stale = (
        sparsity.measure(Run("PPO", 8, 1e-3, delay, lead_rounds=1), start, TINY) for delay in (0, 1)
    )
    assert fresh != stale
    assert fresh == sparsity.measure(Run("PPO", 8, 1e-3, 0, lead_rounds=1), start, TINY)

    capsys.readouterr()
    PaperStages(TINY, folder).run(None)
    assert capsys.readouterr().err == ""


def test_counts_follow_the_bits_at_each_precision_and_gap():
    actor = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.ones_(actor.weight)
    # Above 1, BF16 values are 2**-7 apart and FP16 values 2**-10.
    actor.weight.grad = -torch.tensor([[0, 2**-20, 3 * 2**-10, 2**-7]])
    optimizer = torch.optim.SGD(actor.parameters(), lr=1)
    counter = sparsity.Counter(actor)
    for _ in range(2):
        optimizer.step()
        counter.after_step(optimizer)
        counter.after_step(torch.optim.SGD(torch.nn.Linear(1, 1).parameters()))
    counter.after_round()

    by_gap = counter.result.by_gap
    assert by_gap == {
        1: sparsity.Counts(8, {"float32": 2, "BF16": 5, "FP16": 4}),
        2: sparsity.Counts(4, {"float32": 1, "BF16": 2, "FP16": 2}),
    }
    assert counter.result.per_round == by_gap[2]


@needs_programs
def test_both_directions_cross_each_robots_link_at_their_full_size():
    script = utilisation.Script(0.01, 0, 0, down_bytes=40_000, up_bytes=20_000)
    (replay,) = utilisation.measure(script, replace(TINY, robots=2))
    assert 60_000 < replay.rounds[0].link_bytes < 120_000
    assert 0 < replay.percent(with_uplink=True) < replay.percent(with_uplink=False) < 100


def test_the_7b_model_gives_the_papers_bandwidths_and_counts_coding_time():
    cost = Cost(1e6, Usage(0.3, None), Usage(0.204, None))
    model = Workload("a hundredth", "bf16", 70_000_000, 0.01, 0, {OURS: cost})
    snapshot, pulse, _, free, timed = seven_billion.syncs(model)
    assert snapshot.gbit_per_s_for_target == pytest.approx(20)
    assert pulse.gbit_per_s_for_target == pytest.approx(0.2)
    assert pulse.percent(0.2) == pytest.approx(90)
    assert free.size_bytes == timed.size_bytes == 100e6
    assert timed.gbit_per_s_for_target is None
    assert timed.percent(1e9) == pytest.approx(50)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--redo", "sparsity"], "change --suite"),
        (["--suite", "Paper", "--tasks", "Hopper-v5", "Ant-v5"], "takes one task"),
    ],
)
def test_options_of_the_other_suite_are_explained(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
