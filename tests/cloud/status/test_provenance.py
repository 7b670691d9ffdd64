"""Where a release came from: who records it, who shows it, and that robots never see it."""

import json
import subprocess
import sys

import numpy as np
import pytest

from edge_pulse import EdgePulseError, Publisher, Subscriber
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.cli.main import main
from edge_pulse.keys.enrolment import enroll_trainer
from support.commands import Command
from support.models import model
from support.reporting import report, reports_of
from support.waiting import wait_until


@pytest.fixture
def checkpoint(tmp_path):
    np.savez(tmp_path / "modèle 7.npz", **model(100))
    return str(tmp_path / "modèle 7.npz")


def sources(command):
    return [each["provenance"] for each in json.loads(command("history", "--json"))["releases"]]


def test_every_view_names_what_a_robot_runs(fleet, enroll, broker, checkpoint, command):
    enroll("arm")
    more = "--label", "best \N{GRINNING FACE}", "--metadata", "step=500", "--metadata", "git=a=\x1b"
    command("publish", checkpoint, "--broker", broker.url, "--wait", "0", *more)
    [release] = json.loads(command("history", "--json"))["releases"]
    assert release["provenance"] | {"trainer": None} == {
        "label": "best \N{GRINNING FACE}",
        "file": "modèle 7.npz",
        "step": 500,
        "run": None,
        "trainer": None,
        "metadata": {"git": "a=\\x1b"},
    }
    with Publisher(fleet, broker.url) as publisher, reports_of(fleet) as reports:
        report(reports, "arm", publisher.latest)
    [row] = [line for line in command("status").splitlines() if line.startswith("arm")]
    for text in (row, command("history"), command("audit")):
        assert "modèle 7.npz, step 500" in text and "best \N{GRINNING FACE}" in text
    assert json.loads(command("audit", "--json"))["entries"][-1]["provenance"]["step"] == 500


def test_it_changes_no_patch_and_undoes_no_rejection(fleet, enroll, broker):
    with Publisher(fleet, broker.url) as publisher, Subscriber(enroll("arm"), broker.url) as robot:
        receipts = [publisher.publish(model(100))]
        robot.reject(robot.wait(timeout=30), "it fell")
        receipts.append(publisher.publish(model(100)))
        notes = {f"key {n}": "x" * 200 for n in range(30)}
        receipts.append(publisher.publish(model(100), label="again", provenance=notes))
        assert publisher.wait(receipts[2]).states == {"arm": "rejected"}
    assert len({each.digest for each in receipts}) == 1 and robot.current is None
    assert receipts[1].patch_bytes == receipts[2].patch_bytes


def test_pin_and_rollback_take_the_newest_release_with_a_label(fleet, publish, command, capsys):
    publish(1, 2, label="café")
    publish(3)
    assert "stands for version 2" in command("rollback", "--to", "cafe\N{COMBINING ACUTE ACCENT}")
    assert "to version 2" in command("pin", "café")
    assert main(["pin", "Cafe", f"--fleet={fleet}"]) == 1
    assert "did you mean 'café'" in capsys.readouterr().err


def test_a_label_amid_a_stream_is_in_the_audit_and_named_once_it_is_gone(
    fleet, publish, command, capsys
):
    publish(1, 2, history=1)
    publish(3, label="good", provenance={"file": "model_3.pt"})
    publish(4, 5, 6)
    _, before, labelled, after = command("audit").splitlines()
    assert "2 releases" in before and "3 (good)" in labelled and "3 releases" in after
    assert main(["pin", "good", f"--fleet={fleet}"]) == 1
    assert "no longer keeps 'good', which was version 3 (model_3.pt)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"label": "v12"}, "would pass for a version"),
        ({"label": ""}, "cannot name a label"),
        ({"provenance": {"step": "last"}}, "whole number"),
        ({"provenance": {"note": "x" * 201}}, "at most 200"),
        ({"provenance": {"note": [1]}}, "must be a number, or text"),
        ({"provenance": dict.fromkeys(map(str, range(40)), "")}, "at most 32 keys"),
        ({"provenance": "run"}, "must map names"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_published(fleet, no_broker, options, problem):
    with Publisher(fleet, no_broker) as publisher:
        with pytest.raises(EdgePulseError, match=problem):
            publisher.publish(model(10), **options)
        assert publisher.latest is None


def test_a_script_is_named_and_odd_metadata_stops_nothing(fleet, no_broker, tmp_path, command):
    (script := tmp_path / "learn.py").write_text(f"""
import edge_pulse, numpy
with edge_pulse.Publisher({str(fleet)!r}, {no_broker!r}) as publisher:
    for metadata in ({{"step": numpy.int64(7), "run": "a"}}, {{"step": -0.5, "run": [1]}}):
        publisher.publish({{"w": numpy.ones(1)}}, metadata=metadata)
""")
    subprocess.run([sys.executable, script], check=True, capture_output=True)
    found = [(each["trainer"], each["step"], each["run"]) for each in sources(command)]
    assert found == [("learn.py", None, None), ("learn.py", 7, "a")]


def test_watch_on_a_trainers_machine_names_the_file_and_the_run(fleet, broker, tmp_path, command):
    enroll_trainer(fleet, "gpu", tmp_path / "gpu")
    (job := tmp_path / "run 3/checkpoints").mkdir(parents=True)
    np.savez(job / "model_5.npz", **model(100))
    words = ["watch", job, "--fleet", tmp_path / "gpu", "--broker", broker.url, "--settle", 0]
    words += ["--label", "nightly", "--metadata", "seed=4"]
    with Publisher(fleet, broker.url) as served, Command(words, tmp_path):
        wait_until(lambda: served.latest)
    [source] = sources(command)
    assert (source["file"], source["run"], source["label"]) == ("model_5.npz", "run 3", "nightly")
    assert source["metadata"] == {"seed": "4"}


def test_a_release_that_is_reissued_after_a_restore_keeps_its_source(fleet, publish, command):
    publish(1, label="good")
    with Catalogue.open(fleet) as catalogue:
        Channel(catalogue, "default").continue_above(9)
    assert [source["label"] for source in sources(command)] == ["good", "good"]
