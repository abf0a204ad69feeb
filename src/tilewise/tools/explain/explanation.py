"""What `tw.explain` returns: text for a terminal, and HTML for a notebook."""

import html
import textwrap
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilewise.schedule.halos import Halo
from tilewise.schedule.schedules import Block

_INNER_WIDTH = 24
_SVG_WIDTH, _SVG_HEIGHT, _SVG_MARGIN = 360, 120, 22


class Figure(NamedTuple):
    name: str
    value: str
    basis: Literal["counted", "modelled", "measured", ""] = ""
    """Counted from the code, modelled by rule, or measured on the device."""


def counted(name: str, value: str) -> Figure:
    return Figure(name, value, "counted")


class TileDiagram(NamedTuple):
    tile: Block
    halo: Halo

    def text(self) -> list[str]:
        top, bottom, left, right = self.halo
        before, after = (f"{side:^7}" if side else "" for side in (left, right))
        inside = f"{self.tile.rows} x {self.tile.columns}"
        edge = "+" + "-" * _INNER_WIDTH + "+"
        rows = [
            *[(f"{top:^{len(edge)}}", False)] * bool(top),
            (edge, False),
            (f"|{inside:^{_INNER_WIDTH}}|", True),
            (edge, False),
            *[(f"{bottom:^{len(edge)}}", False)] * bool(bottom),
        ]
        if not any(self.halo):
            return [row for row, _ in rows]
        blank = " " * len(before), " " * len(after)
        framed = [f":{row.join((before, after) if middle else blank)}:" for row, middle in rows]
        return ["." * len(framed[0]), *framed, ":" + "." * (len(framed[0]) - 2) + ":"]

    def svg(self) -> str:
        """The diagram as SVG, to scale on each axis."""
        top, bottom, left, right = self.halo
        across = _SVG_WIDTH / (left + self.tile.columns + right)
        down = _SVG_HEIGHT / (top + self.tile.rows + bottom)
        width, height = self.tile.columns * across, self.tile.rows * down
        return (
            f'<svg width="{_SVG_WIDTH}" height="{_SVG_HEIGHT + _SVG_MARGIN}">'
            f'<rect width="{_SVG_WIDTH}" height="{_SVG_HEIGHT}" fill="#f2c57c"/>'
            f'<rect x="{left * across:.1f}" y="{top * down:.1f}" width="{width:.1f}" '
            f'height="{height:.1f}" fill="#4f86c6"/>'
            f'<text y="{_SVG_HEIGHT + 16}" font-size="13" fill="currentColor">'
            "The tile (blue) and its halo (amber)</text></svg>"
        )


class Section(NamedTuple):
    title: str
    figures: tuple[Figure, ...]
    picture: TileDiagram | None = None


@dataclass(frozen=True, repr=False)
class Explanation:
    title: str
    sections: tuple[Section, ...]
    verdict: str
    """A sentence on what limits the speed."""
    launches: int
    seconds: float
    copy_seconds: float

    def __repr__(self) -> str:
        lines = [self.title]
        for title, figures, picture in self.sections:
            lines += ["", title]
            if picture:
                lines += ["", *(f"    {row}" for row in picture.text()), ""]
            for name, value, basis in figures:
                text = f"{value} [{basis}]" if basis else value
                lines.append(
                    textwrap.fill(
                        text, 100, initial_indent=f"  {name:<20}", subsequent_indent=" " * 22
                    )
                )
        return "\n".join([*lines, "", textwrap.fill(self.verdict, 100)])

    def _repr_html_(self) -> str:
        parts = [f"<h4>{html.escape(self.title)}</h4>"]
        for title, figures, picture in self.sections:
            cell = '<td style="text-align: left">{}</td>'.format
            rows = ("".join(cell(html.escape(each)) for each in figure) for figure in figures)
            table = "".join(f"<tr>{row}</tr>" for row in rows)
            parts += [
                f"<h5>{html.escape(title)}</h5>",
                picture.svg() if picture else "",
                f"<table>{table}</table>",
            ]
        return "".join([*parts, f"<p>{html.escape(self.verdict)}</p>"])
