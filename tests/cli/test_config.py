"""Options from the environment and from a TOML file."""

import argparse
import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from edge_pulse.cli import config
from edge_pulse.cli.main import _parser, main
from edge_pulse.cli.options import broker_from
from edge_pulse.cli.parser import Parser
from edge_pulse.errors import EdgePulseError
from edge_pulse.mqtt.broker import endpoint_of

COMMANDS = entry_points(group="edge_pulse.commands").names
URL = "mqtt://127.0.0.1:1"  # only parsed
BASE = f'broker = "{URL}"\nfleet = "fleet"\n'
SECRET = "hunter2"


def toy_parser(_chosen=""):
    root = Parser(prog="toy")
    group = root.add_subparsers(required=True).add_parser("group")
    group.add_argument("--outer")
    leaf = group.add_subparsers(required=True).add_parser("leaf")
    add = leaf.add_argument
    add("--tag", action="append")
    add("--pair", action="append", nargs=2, type=int)
    add("--files", action="extend", nargs="+", type=Path)
    add("--colour", action=argparse.BooleanOptionalAction, default=True)
    add("--no-wait", dest="wait", action="store_false")
    add("--verbose", action="count")
    add = leaf.add_mutually_exclusive_group(required=True).add_argument
    add("--all", action="store_true")
    add("--one")
    return root


@pytest.fixture
def parse(tmp_path, monkeypatch):
    def parsed(command, text="", build=_parser, **variables):
        (tmp_path / "a.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        with monkeypatch.context() as patch:
            for name, value in {"config": str(tmp_path / "a.toml"), **variables}.items():
                patch.setenv(f"EDGE_PULSE_{name.upper()}", value)
            words, commands = command.split(), COMMANDS if build is _parser else ["group"]
            return config.parse(build(words[0]), words, commands, build)

    return parsed


def test_precedence(parse):
    top = BASE + 'channel = "top"\n'
    table = top + '[serve]\nchannel = "table"\n[agent]\nchannel = "other"'
    assert parse("serve", BASE).channel is None
    assert parse("serve", top).channel == "top"
    assert parse("serve", table, channel="").channel == "table"
    assert parse("serve", table, channel="variable\r").channel == "variable"
    assert parse("serve --chan default", table, channel="variable").channel == "default"


def test_paths_are_relative_to_their_source(parse, tmp_path):
    assert parse("serve", BASE).fleet == tmp_path / "fleet"
    assert parse("serve", BASE, fleet="here").fleet == Path("here")
    assert parse("serve", BASE + '[serve]\nfleet = "~/f"').fleet == Path.home() / "f"


def test_values_get_the_command_lines_types(parse):
    text = "steps = 5e5\nhidden-sizes = [8, 4]\nresume = true\nmqtt-version = 5\nchannel = 1.10"
    args = parse("train Task", BASE + text, learning_rate="1e-3", json="Yes")
    assert (args.steps, args.hidden_sizes, args.learning_rate) == (500_000, [8, 4], 1e-3)
    assert (args.resume, args.json, args.mqtt_version, args.channel) == (True, True, "5", "1.10")
    args = parse("train Task", BASE + text, hidden_sizes="3 2", resume="0")
    assert (args.hidden_sizes, args.resume) == ([3, 2], False)


def test_a_stronger_source_displaces_an_options_rivals(parse):
    text = BASE + 'steps = 1\nprecision = "BF16"\n'
    assert parse("train Task", text).precision == "bf16"
    for args in (
        parse("train T --action-error 0.1", text),
        parse("train T", text, action_error=".1"),
    ):
        assert (args.precision, args.action_error) == (None, 0.1)
    with pytest.raises(EdgePulseError, match=r"action-error cannot go with .*precision"):
        parse("train Task", text + "action_error = 0.1")


def test_every_kind_of_option_in_a_nested_command(parse, tmp_path, capsys):
    text = """
        [group]
        outer = "o"
        tag = "outer"
        [group.leaf]
        tag = ["-a", "b c"]
        pair = [[1, 2], [3, 4]]
        files = "x"
        colour = false
        no-wait = true
        verbose = 2
        all = true
    """
    args = parse("group leaf", text, toy_parser)
    assert (args.outer, args.tag, args.pair) == ("o", ["-a", "b c"], [[1, 2], [3, 4]])
    assert (args.files, args.colour, args.wait) == ([tmp_path / "x"], False, False)
    assert (args.verbose, args.all) == (2, True)
    args = parse("group leaf --tag z --one 1", text, toy_parser, no_colour="false", files="p 'q r'")
    assert (args.tag, args.all, args.colour) == (["z"], False, True)
    assert args.files == [Path("p"), Path("q r")]
    with pytest.raises(SystemExit):
        parse("group leaf", text, toy_parser, all="false")
    assert "required: --all or --one" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_any_editors_file_gives_the_same_options(parse, encoding, newline):
    plain = BASE + 'channel = "bras é"\n[serve]\nchunk-bytes = 2048\n'
    text = plain.replace("chunk-bytes", "Chunk_Bytes").replace("serve", "SERVE")
    text = "\ufeff" * ("16" in encoding) + text.replace("\n", newline)
    args = parse("serve", text.encode(encoding))
    assert args == parse("serve", plain)
    assert (args.channel, args.chunk_bytes) == ("bras é", 2048)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'pasword = "{SECRET}"', "did you mean 'password'"),
        ("[serv]", "did you mean 'serve'"),
        ("[serve]\nhistroy = 1", r"\[serve\] has no option 'histroy'; did you mean 'history'"),
        ("[serve]\nrobot = 'x'", "has no option 'robot'"),
        ("video = true", r"put it in \[demo\]"),
        ("history = 0", "a.toml: history: '0' is not a whole number"),
        ("mqtt-version = 4", "not one of auto"),
        (f"channel = ['{SECRET}']", "takes a number, or text"),
        ("ca-file = ''", "path is empty"),
        ("ca_file = 'a'\nCA-FILE = 'b'", "twice"),
        (f"password = {SECRET}", "not valid TOML.*line 3"),
        (f'password = "{SECRET}\\q"', "not valid TOML"),
        (f"password = ['{SECRET}']", "in quotes"),
        (f"password = '{SECRET}'\npassword-file = 'p'", "keep one"),
        (f"password = '{SECRET}é'".encode("latin-1"), "save it as UTF-8"),
        pytest.param("#" * 2**20, "over 1 MiB", id="huge"),
    ],
)
def test_mistakes_are_named_without_the_password(parse, text, expected):
    with pytest.raises(EdgePulseError, match=expected) as caught:
        parse("serve", BASE.encode() + text if isinstance(text, bytes) else BASE + text)
    assert SECRET not in str(caught.value)


def test_the_strongest_password_wins(parse, tmp_path):
    def login(*arguments, **variables):
        endpoint = endpoint_of(broker_from(parse(*arguments, **variables)))
        return endpoint.username, endpoint.password

    (tmp_path / "p").write_text("from a file\n")
    text = BASE + "username = 'ann'\n"
    assert login("serve", text + "password = ' x '") == ("ann", " x ")
    assert login("serve", text + "password-file = 'p'", password="y") == ("ann", "y")
    assert login(f"serve --password-file {tmp_path}/p", text, password="y")[1] == "from a file"
    assert login("serve --broker mqtt://bob:z@127.0.0.1:1", text, password="y") == ("bob", "z")


@pytest.mark.parametrize("flag", [["--password", SECRET], [f"--password={SECRET}"]])
def test_a_password_on_the_command_line_is_refused_unprinted(flag, capsys):
    with pytest.raises(SystemExit):
        main(["serve", *flag])
    error = capsys.readouterr().err
    assert "EDGE_PULSE_PASSWORD" in error and SECRET not in error


def test_experiments_read_only_their_own_table(parse, monkeypatch):
    args = parse("simulate", BASE + "seed = 1\n[simulate]\nseeds = 3", channel="real")
    assert (args.fleet, args.seed, args.channel) == (None, None, "default")
    assert args.seeds == parse("simulate --seeds 3").seeds
    monkeypatch.setenv("EDGE_PULSE_PASSWORD", SECRET)
    with config.environment_for("demo"):
        assert "EDGE_PULSE_PASSWORD" not in os.environ
    assert os.environ["EDGE_PULSE_PASSWORD"] == SECRET


def test_a_real_command_with_the_flag_on_either_side(tmp_path, capsys):
    path = tmp_path / "a.toml"
    path.write_text(BASE + "[init]\nencrypt = true\n[enroll]\nout = 'robot'")
    assert main(["--config", str(path), "init", str(tmp_path / "f")]) == 0
    assert main(["enroll", str(tmp_path / "f"), "arm", "--config", str(path)]) == 0
    assert "encrypted" in capsys.readouterr().out and (tmp_path / "robot/device.key").exists()
    assert main(["init", str(tmp_path / "g"), "--config", str(tmp_path / "none")]) == 1
    assert "cannot read the config file" in capsys.readouterr().err


def test_other_commands_are_not_imported_without_need(tmp_path):
    (tmp_path / "a.toml").write_text(f"broker = '{URL}'\nidentity = 'none'\n[train]\nsteps = 1")
    code = (
        "import sys; from edge_pulse.cli.main import main; main(['agent', '--config', 'a.toml']);"
        "print([m for m in sys.modules if m.startswith(('edge_pulse_cloud', 'edge_pulse_sims'))])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "[]\n" and "device.key is missing" in done.stderr


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_help_needs_no_valid_file(command, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("EDGE_PULSE_CONFIG", str(tmp_path / "none"))
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--config FILE" in capsys.readouterr().out
