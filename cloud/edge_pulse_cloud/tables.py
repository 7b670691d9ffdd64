"""Tables for terminals."""

import unicodedata
from collections.abc import Container, Iterable, Sequence

from edge_pulse.events import printable


def table(rows: Iterable[Sequence[str]], right: Container[int] = ()) -> list[str]:
    """`right` are the places of the columns that align to the right. Cells are made printable."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width_of, column)) for column in zip(*cells, strict=True)]

    def padded(place: int, cell: str) -> str:
        space = " " * (widths[place] - _width_of(cell))
        return space + cell if place in right else cell + space

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cells]


def _width_of(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(each) in "WF" for each in text)
    return len(text) + wide - sum(unicodedata.combining(each) > 0 for each in text)
