import re

from support.paths import ROOT


def test_the_threat_model_names_real_tests_or_a_reason_for_each_attack():
    text = (ROOT / "docs/design/threat-model.md").read_text()
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", text))
    assert named - set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE)) == set()
    tuf = text.split("## The attacks that TUF lists")[1].split("\n## ")[0]
    rows = [line for line in tuf.splitlines() if line.startswith("|")][2:]
    assert len(rows) == 10
    assert all("`test_" in row or "Out of scope: " in row for row in rows)
