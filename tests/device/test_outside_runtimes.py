"""The C++ example and the guide's Python 3.8 controller, each updated through a real agent."""

import ast
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edge_pulse import Publisher
from support.paths import ROOT
from support.snippets import Snippets

GUIDES = ROOT / "docs/guides"
STRICT = "-Wall -Wextra -Wpedantic -Werror -fsanitize=undefined -fno-sanitize-recover"


@pytest.fixture
def compiler():
    if not shutil.which("g++"):
        missing = pytest.fail if os.environ.get("EDGE_PULSE_REQUIRE_TOOLS") == "1" else pytest.skip
        missing("g++ is not installed")


@pytest.fixture(params=["3.8", "ours"])
def controllers_python(request):
    if request.param == "ours":
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for path in [*pyenv.glob("versions/3.8.*/bin/python"), shutil.which("python3.8")]:
        if path and subprocess.run([path, "-V"], capture_output=True).returncode == 0:
            return str(path)
    pytest.skip("there is no Python 3.8 on PATH or in pyenv")


@pytest.fixture
def page(broker, device, tmp_path):
    with Snippets(tmp_path, broker.url) as snippets:
        yield snippets


def orders_of(page, marker):
    [output] = (text for command, text in page.outputs.items() if marker in command)
    return output.splitlines()


def test_the_cpp_example_follows_an_agent(compiler, page, fleet, broker, device, tmp_path):
    (tmp_path / "device").symlink_to(ROOT / "device")
    runtime = "./runtime robot-1"
    page.run(
        GUIDES / "cpp.md",
        replace={"g++": f"g++ {STRICT}"},
        background={runtime: "hold", "edge-pulse agent": "no release yet"},
    )
    with Publisher(fleet, broker.url) as publisher:
        page.wait_for(runtime, "act 1.5")
        for files, reason in [
            ({"weights.txt": b"1 2 3", "bias.txt": b"0 0"}, "weights.txt must hold 6 numbers"),
            ({"weights.txt": b"1 " * 6, "bias.txt": b"0 0 0"}, "bias.txt must hold 2 numbers"),
            ({"weights.txt": b"1 " * 6}, "cannot open .*bias.txt"),
            ({"weights.txt": b"1e308 " * 6, "bias.txt": b"0 0"}, "not finite"),
        ]:
            publisher.publish({}, files=files)
            page.wait_for("edge-pulse agent", reason)
        # Only the two files of one release add up to equal actions.
        for n in range(10, 15):
            files = {"weights.txt": b"%d 0 0\r\n0 0 0\r\n" % n, "bias.txt": b"0 %d" % n}
            publisher.publish({}, files=files)
            page.wait_for(runtime, f"act {n}")
    (device / "current.accepted").unlink()  # as the agent does when it has no fallback
    page.wait_for(runtime, "act 14.*\nhold")
    page.stop()
    updates = [f"act {n}.000000 {n}.000000" for n in range(10, 15)]
    assert orders_of(page, runtime) == ["hold", "act 1.500000 5.000000", *updates, "hold"]


def test_the_header_never_returns_part_of_a_release(compiler, tmp_path):
    source = Path(__file__).with_name("cpp_races.cpp")
    options = ["-std=c++17", "-pthread", *STRICT.split(), "-I", ROOT / "device/cpp"]
    subprocess.run(["g++", *options, source, "-o", tmp_path / "races"], check=True)
    lines = subprocess.check_output(["./races"], cwd=tmp_path, text=True, timeout=30).splitlines()
    assert "cannot read the agent's link" in lines.pop(6)
    assert lines == [
        "no link: none",
        "last slash: 1 1",
        "pruned: 2 2",
        "pruned and thrown: 3 3",
        "withdrawn: none",
        "restless: current changed during each of 8 loads; publish less often",
        "failed: 12",
    ]


def test_the_guide_for_older_systems_works(
    controllers_python, page, fleet, broker, device, tmp_path
):
    guide = GUIDES / "older-systems.md"
    code = guide.read_text(encoding="utf-8").split("```python\n")[1].split("```")[0]
    ast.parse(code, feature_version=(3, 8))
    (tmp_path / "controller.py").write_text(code)
    python, controller = shlex.quote(controllers_python), "controller.py robot-1"
    page.run(
        guide,
        skip={
            "micromamba": "the tests' own Python stands in for the agent's",
            "pip install": "it has the packages",
            "class Follower": "saved as controller.py",
        },
        replace={"python3.8": python, "agent-python/bin/python -I": shlex.quote(sys.executable)},
        background={controller: "hold", "edge_pulse agent": "no release yet"},
    )
    with Publisher(fleet, broker.url) as publisher:
        page.wait_for(controller, "act 3.0")
        publisher.publish({}, files={"gains.json": b"{}"})
        page.wait_for("edge_pulse agent", "KeyError: 'gain'")
        publisher.publish({}, files={"gains.json": b'{"gain": 4}'})
        page.wait_for(controller, "act 8.0")
    (device / "current.accepted").unlink()
    page.wait_for(controller, "act 8.0\nhold")
    page.stop()
    assert orders_of(page, controller) == ["hold", "act 3.0", "act 8.0", "hold"]
