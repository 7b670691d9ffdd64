import os
import re

from edge_pulse.cli.main import _parser
from tools.command_reference import PAGE, render


def test_the_page_is_what_the_parsers_say():
    assert PAGE.read_text(encoding="utf-8") == render(), "it is stale; refresh it with `make docs`"


def test_the_page_is_the_same_on_any_machine(monkeypatch):
    here = render()
    monkeypatch.setenv("COLUMNS", "31")
    monkeypatch.setattr(os, "cpu_count", lambda: 97)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(97), raising=False)
    assert render() == here


def test_every_option_in_a_commands_help_is_in_its_section_or_linked_from_it():
    _, *parts = re.split(r"^#+ (.*)$", render(), flags=re.MULTILINE)
    titles = [title.lower().replace(" ", "-") for title in parts[::2]]
    assert len(set(titles)) == len(titles), "two sections have one anchor"
    sections = dict(zip(titles, parts[1::2], strict=True))
    for parser in list(_parser("").tree())[1:]:
        text = sections["-".join(parser.prog.split()[1:])]
        text += "".join(sections[anchor] for anchor in re.findall(r"\]\(#(.*?)\)", text))
        for flag in re.findall(r"^  (--[\w-]+)", parser.format_help(), flags=re.MULTILINE):
            assert flag == "--config" or re.search(rf"\| `{flag}[ ,`]", text), (parser.prog, flag)
