"""The runner must fail when a page is wrong. The configuration's page is its real example."""

import pytest

from edge_pulse.keys.enrolment import enroll_device
from support.paths import ROOT
from support.snippets import Snippets

CONFIGURATION = ROOT / "docs/reference/configuration.md"


def run(tmp_path, text, **options):
    (tmp_path / "page.md").write_text(text)
    with Snippets(tmp_path, "mqtt://127.0.0.1:1") as page:
        page.run(tmp_path / "page.md", **options)


def test_a_shell_keeps_its_state_and_its_broker_is_ours(tmp_path):
    script = "mkdir a\ncd a\nexport X=\\\nmqtts://localhost:8883\ncat > out <<END\n$X\nEND\n"
    run(tmp_path, f"```sh\n{script}```\n")
    assert (tmp_path / "a/out").read_text() == "mqtt://127.0.0.1:1\n"


@pytest.mark.parametrize(
    ("block", "options"),
    [
        ("sh\nfalse\ntrue", {}),
        ("python\nassert False", {}),
        ("sh\necho ready", {"background": {"echo": "serving"}}),
        ("sh\ntrue", {"skip": {"gone": "a stale marker"}}),
    ],
)
def test_a_broken_page_fails(tmp_path, block, options):
    with pytest.raises(AssertionError):
        run(tmp_path, f"```{block}\n```\n", **options)


def test_the_configuration_page_works(mosquitto, fleet, tmp_path):
    enroll_device(fleet, "robot-1", tmp_path / "robot-1")
    with Snippets(tmp_path, mosquitto.url) as page:
        page.run(
            CONFIGURATION,
            replace={'ca-file = "ca.crt"': ""},  # this broker has no TLS
            background={"edge-pulse serve": "serving channel 'night'"},
        )
