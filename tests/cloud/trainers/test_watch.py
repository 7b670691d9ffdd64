"""The watcher is given the time, so these tests do not wait. Files get their times from it too."""

import logging
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save

from edge_pulse import Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse_cloud.checkpoints import ReadOptions
from edge_pulse_cloud.watch import bookmarks
from edge_pulse_cloud.watch.folder import JobFolder
from edge_pulse_cloud.watch.names import Position, order_of, position_in, series_of
from edge_pulse_cloud.watch.watcher import MISSING_FILES_S
from support.watching import job_in

GOLDEN = Path(__file__).parents[2] / "golden"


@pytest.fixture
def job(fleet, no_broker, tmp_path, caplog):
    caplog.set_level(logging.INFO, "edge_pulse")
    with (
        Publisher(fleet, no_broker) as publisher,
        job_in(tmp_path / "run [1] é", fleet, publisher, caplog) as job,
    ):
        yield job


def tensors(value):
    return save({"w": np.full(64, value, np.float32)})


def rsl_rl(step, tmp_path, value=None):
    weight = torch.full((2, 4), float(step if value is None else value))
    state = {"std": torch.ones(2), "actor.0.weight": torch.ones(4, 3), "actor.2.weight": weight}
    state |= {"actor.0.bias": torch.zeros(4), "actor.2.bias": torch.zeros(2)}
    state |= {"critic.0.weight": torch.ones(1, 3), "critic.0.bias": torch.ones(1)}
    torch.save({"model_state_dict": state, "iter": step}, tmp_path / "scratch")
    return (tmp_path / "scratch").read_bytes()


ELU = ReadOptions(activation="elu")
FILES = ReadOptions(files=True)


def test_model_1000_follows_model_950_and_nothing_goes_backwards(job, tmp_path):
    job.watch(ELU)
    assert job.run() == []  # the folder does not exist yet
    for step in (50, 950, 900):
        job.write(f"model_{step}.pt", rsl_rl(step, tmp_path))
    assert job.run() == ["model_950.pt"]
    for step in (1050, 1000):
        job.write(f"model_{step}.pt", rsl_rl(step, tmp_path))
    assert job.run() == ["model_1000.pt", "model_1050.pt"]
    assert job.complaints() == []

    job.write("model_999.pt", rsl_rl(999, tmp_path))
    assert job.run() == []
    (complaint,) = job.complaints()
    assert "model_999.pt" in complaint and "--start-over" in complaint
    assert job.publisher.latest.weights["actor.2.weight"][0, 0] == 1050


def test_a_restart_neither_repeats_nor_goes_back(job):
    job.write("model_950.safetensors", tensors(950))
    newest = job.write("model_1000.safetensors", tensors(1000))
    assert job.watch().run() == ["model_1000.safetensors"]
    assert job.watch().run() == []
    newest.unlink()
    assert job.watch().run() == []
    assert "--start-over" in job.complaints()[0]
    assert job.watch(start_over=True).run() == ["model_950.safetensors"]
    for step in (1100, 1200):
        job.write(f"model_{step}.safetensors", tensors(step))
    assert job.watch().run() == ["model_1200.safetensors"]


def hotfix(job, value=-1.0):
    return job.publisher.publish({"w": np.full(64, value, np.float32)}).version


@pytest.mark.parametrize("name", ["model_5.safetensors", "latest.safetensors"])
@pytest.mark.parametrize("then", ["nothing", "rollback", "long history", "another folder"])
def test_a_restart_leaves_a_hotfix_until_there_is_a_new_checkpoint(job, fleet, name, then):
    job.write(name, tensors(5))
    assert job.watch().run() == [name]
    hotfix(job)
    if then == "rollback":
        assert main(["rollback", "--fleet", str(fleet)]) == 0
    elif then == "long history":
        job.channel.releases.retain(1, None)
        for value in range(4):
            hotfix(job, value)
        assert job.channel.releases.oldest().version > 1
    elif then == "another folder":
        job.write("fix/model_1.safetensors", tensors(1))
        assert job.watch(folder=JobFolder(job.folder / "fix", None, False)).run()
        (job.folder / "fix" / "model_1.safetensors").unlink()
    job.write(name, tensors(5))  # as a sync does: the same bytes, with a later time
    assert job.watch().run() == []
    assert "stays until there is a new checkpoint" in job.said("watch_resumed")[-1]
    job.write(name.replace("5", "6"), tensors(6))
    assert job.run() == [name.replace("5", "6")]


@pytest.mark.parametrize("stored", [0.1, np.float16(0.1)], ids=["exact", "rounded"])
def test_a_position_that_only_the_history_holds_is_found_and_then_outlives_it(job, stored):
    path = job.write("latest.safetensors", tensors(0.1))
    folder, written_ms = (
        JobFolder(job.folder, None, False).identity,
        int(path.stat().st_mtime * 1e3),
    )
    position = {"format": 1, "folder": folder, "name": path.name, "written_ms": written_ms}
    job.publisher.publish({"w": np.full(64, stored, np.float32)}, metadata={"watch": position})
    hotfix(job)
    assert job.watch().run() == []
    job.channel.releases.retain(1, None)
    for value in range(4):
        hotfix(job, value)
    assert job.watch().run() == []
    job.write(path.name, tensors(0.2))
    assert job.run() == [path.name]


def test_a_rounded_release_of_an_older_watch_is_not_repeated_for_a_touched_file(job):
    path = job.write("model_5.safetensors", tensors(0.1))
    position = Position(1, JobFolder(job.folder, None, False).identity, path.name, written_ms=1)
    job.publisher.publish({"w": np.full(64, 0.1, np.float16)}, metadata=position.to_metadata())
    hotfix(job)
    assert job.watch().run() == []
    job.write(path.name, tensors(0.2))
    assert job.run() == [path.name]


@pytest.mark.parametrize("pattern", ["model_{}.safetensors", "latest.safetensors"])
@pytest.mark.parametrize("how", ["rollback", "publish"])
def test_an_earlier_release_that_is_published_again_does_not_turn_watch_back(
    job, fleet, pattern, how
):
    job.write(pattern.format(1), tensors(1))
    job.watch().run()
    good = job.publisher.latest
    job.write(pattern.format(2), tensors(2))
    assert job.run() == [pattern.format(2)]
    if how == "rollback":
        assert main(["rollback", "--fleet", str(fleet)]) == 0
    else:
        job.publisher.publish(good.weights, metadata=good.metadata)
    assert job.watch().run() == []
    job.write(pattern.format(3), tensors(3))
    assert job.run() == [pattern.format(3)]


@pytest.mark.parametrize("is_watched_first", [False, True])
def test_the_same_weights_are_the_same_content_whoever_publishes_them(job, is_watched_first):
    def by_watch(name, value):
        job.write(name, tensors(value))
        assert job.watch().run() == [name]
        return job.publisher.latest.digest

    def by_hand():
        return job.publisher.publish({"w": np.full(64, 1, np.float32)}).digest

    first = by_watch("model_1.safetensors", 1) if is_watched_first else by_hand()
    assert by_watch("model_2.safetensors", 2) != first
    assert job.publisher.latest.metadata["watch"]["name"] == "model_2.safetensors"
    assert by_watch("model_3.safetensors", 1) == by_hand() == first
    assert job.watch().run() == []


def test_a_checkpoint_of_an_abandoned_run_does_not_move_watch_on(job):
    job.write("model_900.safetensors", tensors(9))
    assert job.watch().run() == ["model_900.safetensors"]
    (job.folder / "model_900.safetensors").unlink()
    job.write("model_1.safetensors", tensors(1))
    assert job.watch(start_over=True).run() == ["model_1.safetensors"]
    job.publisher.publish({"w": np.full(64, 9, np.float32)})
    job.write("model_2.safetensors", tensors(2))
    assert job.watch().run() == ["model_2.safetensors"]


def test_a_files_time_decides_nothing(job):
    path = job.write("latest.safetensors", tensors(1))
    assert job.watch().run() == [path.name]
    job.write(path.name, save({"w": np.ones(64, np.float32)}, {"saved": "again"}))
    assert job.run() == []
    os.utime(job.write(path.name, tensors(2)), (1, 1))
    assert job.run() == [path.name]
    os.utime(job.write("model_3.safetensors", tensors(3)), (0, 0))
    assert job.run() == ["model_3.safetensors"]


def rl_games(epoch, tmp_path):
    model = {"a2c_network.mu.weight": torch.full((2, 4), float(epoch))}
    torch.save({"model": model, "epoch": epoch, "frame": 64 * epoch}, tmp_path / "scratch")
    return (tmp_path / "scratch").read_bytes()


RL_GAMES = [
    ("last_Go2_ep_50_rew_-inf.pth", 50),
    ("last_Go2_ep_100_rew_3.5.pth", 100),
    ("last_Go2_ep_200_rew_1.98e-15.pth", 200),
    ("last_Go2_ep_300_rew_nan.pth", 300),
    ("last_Go2_ep_400_rew_[512.3].pth", 400),
    ("last_Go2_ep_500_rew__-1.e-05  2._.pth", 500),
]


@pytest.mark.parametrize("options", [None, FILES])
def test_every_later_epoch_of_rl_games_is_published(job, tmp_path, options):
    job.watch(options)
    for name, epoch in RL_GAMES:
        os.utime(job.write(name, rl_games(epoch, tmp_path)), (1000 - epoch, 1000 - epoch))
        assert job.run() == [name]
    assert job.complaints() == []
    assert list(job.publisher.latest.files) == ["last_Go2_ep.pth"] * bool(options)


def test_rl_games_other_files_go_by_the_epoch_inside(job, tmp_path):
    for name, epoch in [*RL_GAMES[:5], ("Go2.pth", 120)]:
        job.write(name, rl_games(epoch, tmp_path))
    assert job.watch().run() == ["last_Go2_ep_400_rew_[512.3].pth"]
    for name, epoch, is_published in (
        ("last_Go2_ep_400_rew_512.3.pth", 400, False),
        ("Go2.pth", 410, True),
        ("last_Go2ep420rew[5.].pth", 420, True),
        ("last_Go2_frame_27520_rew__7.5_.pth", 430, True),
    ):
        job.write(name, rl_games(epoch, tmp_path))
        assert job.run() == [name] * is_published, name
    assert job.watch().run() == job.complaints() == []


def test_a_falling_loss_in_the_name_is_not_taken_for_the_order(job, tmp_path):
    job.watch()
    for epoch, loss in enumerate(("0.9", "0.5", "1e-05")):
        job.write(f"val_loss={loss}.ckpt", rl_games(epoch, tmp_path))
        assert job.run() == [f"val_loss={loss}.ckpt"]


def test_a_checkpoint_is_tried_again_once_its_settings_are_corrected(job, tmp_path):
    job.write("params/agent.yaml", "policy: {activation: elu}".encode("utf-16"))
    job.write("model_1.pt", rsl_rl(1, tmp_path))
    assert job.watch().run() == []
    job.write("params/agent.yaml", b"policy: {activation: elu}")
    assert job.run() == ["model_1.pt"]


def test_another_folder_is_another_job_even_behind_a_link(job, tmp_path):
    job.write("a/model_900.safetensors", tensors(900))
    job.write("b/model_0.safetensors", tensors(0))
    link = tmp_path / "latest"
    link.symlink_to(job.folder / "a")
    assert job.watch(folder=JobFolder(link, None, False)).run() == ["model_900.safetensors"]
    link.unlink()
    link.symlink_to(job.folder / "b")
    assert job.run() == ["model_0.safetensors"]


def test_a_half_written_file_is_waited_for_and_blocks_nothing(job, tmp_path):
    whole = {step: rsl_rl(step, tmp_path) for step in (1, 2, 3, 4)}
    job.write("model_1.pt", whole[1])
    job.write("model_2.pt", b"")
    assert job.watch(ELU).run() == ["model_1.pt"]
    job.write("model_2.pt", whole[2][:900])
    assert job.run() == []
    assert len([line for line in job.said("checkpoint_waiting") if "incomplete" in line]) == 1
    job.write("model_2.pt", whole[2])
    assert job.run() == ["model_2.pt"]
    job.write("model_3.pt", whole[3][:900])
    job.write("model_4.pt", whole[4])
    assert job.run() == ["model_4.pt"]
    job.write("model_3.pt", whole[3])
    assert job.run() == []


def test_a_bad_checkpoint_gets_one_message_and_the_next_is_published(job):
    job.write("model_1.safetensors", tensors(1))
    job.watch().run()
    job.write("model_2.safetensors", tensors(np.nan))
    gone = job.write("model_3.safetensors", tensors(3))
    job.poll()
    gone.unlink()
    assert job.run() == []
    (complaint,) = job.complaints()
    assert "model_2.safetensors" in complaint and "NaN" in complaint
    job.write("model_4.safetensors", tensors(4))
    assert job.run() == ["model_4.safetensors"]
    assert len(job.complaints()) == 1


def test_a_missing_option_is_reported_once_for_a_full_folder(job, tmp_path):
    for step in range(8):
        job.write(f"model_{step}.pt", rsl_rl(step, tmp_path))
    assert job.watch().run() == []
    (complaint,) = job.complaints()
    assert "model_7.pt" in complaint and "--activation" in complaint


def test_a_file_that_is_overwritten_in_place(job, tmp_path):
    path = job.write("latest.pt", rsl_rl(10, tmp_path))
    only_it = JobFolder(path, None, False)
    assert job.watch(ELU, folder=only_it).run() == ["latest.pt"]
    job.write("latest.pt", rsl_rl(10, tmp_path, value=11))
    assert job.run() == ["latest.pt"]
    assert job.watch(ELU, folder=only_it).run() == []
    job.write("latest.pt", rsl_rl(5, tmp_path))
    assert job.run() == []
    job.write("latest.pt", rsl_rl(20, tmp_path))
    assert job.run() == ["latest.pt"]


def test_logs_and_other_state_are_left_alone(job):
    for name in ("optimizer_9.safetensors", "critic_9.safetensors", "model_9.safetensors.tmp"):
        job.write(name, tensors(9))
    for name in ("events.out.tfevents.17.host", "params/env.yaml", "progress.csv", "stdout"):
        job.write(name, b"step 1, reward 2\n")
    os.mkfifo(job.folder / "pipe")
    job.write("actor_critic_1.safetensors", tensors(1))
    assert job.watch().run() == ["actor_critic_1.safetensors"]
    assert job.complaints() == job.said("checkpoint_waiting") == []


def test_one_series_is_followed_and_a_pattern_chooses_it(job):
    for name in ("policy_1", "policy_2", "teacher_7"):
        job.write(f"{name}.safetensors", tensors(1))
    assert job.watch().run() == ["policy_2.safetensors"]
    job.write("teacher_8.safetensors", tensors(2))
    assert job.run() == []
    (complaint,) = job.complaints()
    assert "--pattern" in complaint
    narrowed = JobFolder(job.folder, "teacher_*", False)
    assert job.watch(folder=narrowed, start_over=True).run() == ["teacher_8.safetensors"]


def test_best_and_final_checkpoints_go_by_the_step_inside(job, tmp_path):
    job.write("best.pt", rsl_rl(5, tmp_path))
    assert job.watch(ELU).run() == ["best.pt"]
    for name, step, is_published in (
        ("model_10.pt", 10, True),
        ("best.pt", 7, False),
        ("final.pt", 25, True),
        ("model_20.pt", 20, False),
        ("model_30.pt", 30, True),
    ):
        job.write(name, rsl_rl(step, tmp_path))
        assert job.run() == [name] * is_published, name


def test_checkpoint_folders_ship_whole(job):
    def write(step, name, data):
        job.write(f"{step:06}/pretrained_model/{name}", data)

    write(5, "config.json", b"{}")
    write(5, "model.safetensors", tensors(5))
    (job.folder / "last").symlink_to("000005")
    folder = JobFolder(job.folder, "*/pretrained_model", True)
    assert job.watch(FILES, folder=folder).run() == ["000005/pretrained_model"]
    write(10, "model.safetensors", tensors(10))
    assert job.run() == []
    write(10, "config.json", b"{ }")
    assert job.run() == ["000010/pretrained_model"]
    assert job.publisher.latest.files == {"config.json": b"{ }", "model.safetensors": tensors(10)}
    write(15, "model.safetensors", tensors(15))
    assert job.run(MISSING_FILES_S + 10) == ["000015/pretrained_model"]
    assert job.complaints() == []


def test_a_numbered_file_keeps_one_name_on_the_robot(job):
    job.write("policy_100.safetensors", tensors(1))
    job.watch(FILES).run()
    assert job.publisher.latest.files == {"policy.safetensors": tensors(1)}


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("rl_model_999_steps.zip", "rl_model_1000_steps.zip"),
        ("checkpoint-500", "checkpoint-1000"),
        ("last_Ant_ep_50_rew_-3.25.pth", "last_Ant_ep_100_rew_12.pth"),
        ("loss=0.9-step=90.ckpt", "loss=0.12-step=100.ckpt"),
        ("val_loss=0.9-epoch=3.ckpt", "val_loss=1e-05-epoch=4.ckpt"),
        ("epoch=3-val_loss=nan.ckpt", "epoch=4-val_loss=0.5.ckpt"),
        ("2026-01-09_10-00/model_900.pt", "2026-01-10_08-00/model_0.pt"),
    ],
)
def test_names_of_common_trainers_are_ordered(older, newer):
    assert series_of(older) == series_of(newer)
    assert order_of(older) < order_of(newer)


def test_a_stored_position_stays_readable():
    stored = {"format": 1, "folder": "0a1b2c3d", "name": "model_9.pt", "written_ms": 5, "step": 9}
    assert position_in({"watch": stored}) == Position(1, "0a1b2c3d", "model_9.pt", 5, 9)
    assert position_in({"watch": "a user's own"}) is position_in({}) is None


def test_a_stored_bookmark_stays_readable_and_a_damaged_one_stops_nothing(job):
    job.channel.set_bookmark("0a1b2c3d", (GOLDEN / "bookmark-v1.json").read_bytes())
    bookmark = bookmarks.load(job.channel, "0a1b2c3d")
    assert (bookmark.position.name, bookmark.version, bookmark.parts) == ("model_9.pt", 7, {"w"})
    job.channel.set_bookmark("0a1b2c3d", b"{")
    assert bookmarks.load(job.channel, "0a1b2c3d") is None


def test_probes_are_not_offered_and_are_refused_with_the_cause(fleet, no_broker, capsys):
    with pytest.raises(SystemExit):
        main(["watch", "--help"])
    assert "--probes FILE" not in capsys.readouterr().out
    assert main(["watch", "x", "--fleet", str(fleet), "--broker", no_broker, "--probes", "p"]) == 1
    assert "fits only one checkpoint" in capsys.readouterr().err


def test_a_pattern_outside_the_folder_is_refused(fleet, no_broker, tmp_path, capsys):
    options = ["--fleet", str(fleet), "--broker", no_broker, "--pattern", "../*.pt"]
    assert main(["watch", str(tmp_path), *options]) == 1
    assert "within the folder" in capsys.readouterr().err


def test_the_command_rounds_delivers_and_stops_on_a_signal(start, fleet, broker, enroll, tmp_path):
    folder = tmp_path / "later"
    options = ["--fleet", fleet, "--broker", broker.url, "--precision", "fp16", "--settle", "0"]
    watch = start("watch", folder, *options)
    watch.wait(lambda: "does not exist yet" in watch.stderr)
    folder.mkdir()
    (folder / "model_1.safetensors").write_bytes(tensors(0.1))
    with Subscriber(enroll("robot"), broker.url) as subscriber:
        assert (
            subscriber.wait(timeout=60).weights["w"].tobytes() == np.full(64, 0.1, "f2").tobytes()
        )
    assert watch.stop(signal.SIGTERM) == 0
    assert "Traceback" not in watch.stderr
