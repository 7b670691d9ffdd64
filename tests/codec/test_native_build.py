"""Building the native codec: into a wheel, without a compiler, and under sanitizers."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

from edge_pulse.codec import native
from fuzz.native import harness
from support.paths import ROOT

pytestmark = pytest.mark.skipif(not native.builds(), reason="there is no C compiler")

SCRIPT = """
import numpy as np
import edge_pulse
from edge_pulse.cli.doctor.command import _check_codec
old = {"w": np.linspace(1, 2, 5000, dtype="f4") ** 2}
patch = edge_pulse.encode_patch(old, new := {"w": old["w"] * np.float32(1.001)})
assert (edge_pulse.apply_patch(old, patch)["w"] == new["w"]).all()
print(edge_pulse.__file__, _check_codec().status, patch.hex(), sep="\\n")
"""


def installed(folder, **environment):
    """Build a wheel from clean sources, and return its name and what the script prints with it."""
    ignored = shutil.ignore_patterns(".*", "*.so", "__pycache__", "runs", "tests", "docs")
    shutil.copytree(ROOT, source := folder / "my sources", ignore=ignored)
    (source / "edge_pulse/codec/c/another-machine.so").touch()
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    subprocess.run(command, cwd=source, env=os.environ | environment, check=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := folder / "site")
    assert not list(site.rglob("another-machine.so"))
    path, *printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], cwd=site, text=True
    ).splitlines()
    assert path.startswith(str(site))
    return wheel.name, *printed


def test_a_wheel_has_the_native_codec_and_works_without_a_compiler(tmp_path):
    name, status, patch = installed(tmp_path / "compiled")
    (tag,) = parse_wheel_filename(name)[-1]
    assert tag in set(sys_tags()) and tag.abi == "none" and tag.platform != "any" and status == "ok"
    name, status, same_patch = installed(tmp_path / "pure", CC="no-such-compiler")
    assert name.endswith("-py3-none-any.whl") and status == "warning" and same_patch == patch


def test_the_sanitizers_find_nothing_in_seeded_inputs(tmp_path):
    program = harness(tmp_path, native.builds()[-1].variant, is_guided=False)
    environment = os.environ | {"LD_PRELOAD": ""}  # the sanitizer's library must come first
    done = subprocess.run([program, "2000"], capture_output=True, text=True, env=environment)
    assert done.stdout == "2000 inputs\n", done.stderr
