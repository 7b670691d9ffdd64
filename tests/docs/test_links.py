"""What the manual points to exists, and so does every page that the rest of the project cites."""

import ast
import pkgutil
import re
import subprocess
from pathlib import Path

import pytest

from support.paths import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]

_FENCE = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)
_SPAN = re.compile(r"`[^`]+`")
_PATH = r"(?<![\w./-])[\w.-]+/[\w./*-]*"
_PLACEHOLDER = re.compile(r"/[A-Z_]+(/|$)")  # as in device/NAME

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def tracked():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return [name for name in git("ls-files", "-z").split("\0") if (ROOT / name).is_file()]


def prose_of(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def code_of(page):
    """Its fenced blocks and its spans in backticks."""
    return "\n".join(
        _FENCE.findall(page.read_text(encoding="utf-8")) + _SPAN.findall(prose_of(page))
    )


def links_of(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", _SPAN.sub("code", prose_of(page)))
    return [target for target in targets if "://" not in target]


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def file_of(link, page):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def leads_somewhere(link, page):
    file, anchor = file_of(link, page), link.partition("#")[2]
    return file.exists() and (not anchor or anchor in anchors_of(file))


@each_page
def test_every_link_and_anchor_exists(page):
    assert [link for link in links_of(page) if not leads_somewhere(link, page)] == []


def test_a_broken_link_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# C++ and `x.y`\n[a](#c-and-xy) [`b`](page.md#gone) ![c](gone.png)\n"
        "```sh\n# gone\n[d](code.md)\n```\n"
    )
    broken = [link for link in links_of(page) if not leads_somewhere(link, page)]
    assert broken == ["page.md#gone", "gone.png"]


def test_the_index_reaches_every_page():
    """Directly, or through the index of a folder."""
    index = DOCS / "README.md"
    reached = {file_of(link, index) for link in links_of(index)}
    for other in [page for page in reached if page.name == "README.md"]:
        reached |= {file_of(link, other) for link in links_of(other)}
    assert {page.resolve() for page in DOCS.rglob("*.md") if page != index} - reached == set()
    assert "docs/README.md" in links_of(ROOT / "README.md")


@each_page
def test_every_repository_path_in_backticks_exists(page, tracked):
    folders = {Path(name).parts[0] for name in tracked if "/" in name}
    named = {path.rstrip("./") for path in re.findall(_PATH, code_of(page))}
    ours = {p for p in named if p.split("/")[0] in folders and not _PLACEHOLDER.search(p)}
    missing = [path for path in sorted(ours) if not any(ROOT.glob(path))]
    # What git ignores, such as cloud/secrets/, is made by the reader.
    assert [path for path in missing if not git("check-ignore", f"{path}/")] == []

    benchmarks = set(re.findall(r"-m benchmarks\.(\w+)", code_of(page)))
    assert benchmarks - {path.stem for path in (ROOT / "benchmarks").iterdir()} == set()


def test_every_page_that_the_project_cites_exists(tracked):
    cited = {
        (name, path.rstrip("."))
        for name in tracked
        for path in re.findall(
            r"(?<![\w/])docs/[\w./#-]+", (ROOT / name).read_text("utf-8", errors="replace")
        )
    }
    assert cited
    assert {pair for pair in cited if not leads_somewhere(pair[1], ROOT / "README.md")} == set()


def test_every_dotted_name_in_the_reference_can_be_imported():
    code = "\n".join(map(code_of, DOCS.glob("reference/*.md")))
    for name in set(re.findall(r"`(edge_pulse\w*(?:\.\w+)+)", code)):
        pkgutil.resolve_name(name)


def test_troubleshooting_quotes_real_messages(tracked):
    texts = [
        node.value
        for name in tracked
        if name.endswith(".py") and name.startswith(("edge_pulse/", "cloud/", "device/"))
        for node in ast.walk(ast.parse((ROOT / name).read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    quotes = re.findall(r"^- `([^`]+)`[:,]", prose_of(DOCS / "troubleshooting.md"), re.MULTILINE)
    assert quotes
    assert [quote for quote in quotes if not any(quote in text for text in texts)] == []
