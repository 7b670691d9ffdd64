"""Writes the tables and plots, as a page of their own or into the marked places of another."""

import re
from pathlib import Path

from edge_pulse.errors import EdgePulseError
from edge_pulse_sims.bench.folder import replacing

_PLACE = re.compile(r"<!-- bench: (.+?) -->.*?<!-- end -->", re.DOTALL)


class Report:
    def __init__(self, sections: dict[str, str], plots: dict[str, bytes]) -> None:
        """`sections` is Markdown by title, and `plots` is by path from the page."""
        self._sections, self._plots = sections, plots

    def write(self, page: Path) -> None:
        sections = (f"## {title}\n\n{body}\n" for title, body in self._sections.items())
        self._save(page, "\n".join(["# edge-pulse bench\n", *sections]))

    def update(self, page: Path) -> None:
        def filled(place: re.Match[str]) -> str:
            if place[1] not in self._sections:
                raise EdgePulseError(
                    f"{page} asks for {place[1]!r}; use one of: {', '.join(self._sections)}"
                )
            return f"<!-- bench: {place[1]} -->\n\n{self._sections[place[1]]}\n\n<!-- end -->"

        self._save(page, _PLACE.sub(filled, read_marked_page(page)))

    def _save(self, page: Path, text: str) -> None:
        for name, content in {**self._plots, page.name: text.encode()}.items():
            with replacing(page.parent / name) as file:
                file.write(content)


def read_marked_page(page: Path) -> str:
    try:
        text = page.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise EdgePulseError(f"{page} is not UTF-8 text; pass a Markdown page") from error
    # A place without its end would swallow the prose up to the next one's.
    if not 0 < len(_PLACE.findall(text)) == text.count("<!-- bench: "):
        raise EdgePulseError(
            f"{page} needs each table's place marked, as docs/results/performance.md has: "
            "<!-- bench: TITLE --> and then <!-- end -->"
        )
    return text
