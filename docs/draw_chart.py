"""Redraws the chart of performance.md from that page's own tables."""

import re
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parent
SERIES = {"CUDA": ("H100", "#2a6fdb"), "the CPU": ("two CPU cores", "#d9730d")}
LEFT, TOP, ROW, UNIT, LONGEST = 215, 50, 32, 55, 7


def ratios(section):
    """Those of the first table under a heading, but for users' own stencils."""
    page = (DOCS / "performance.md").read_text("utf-8")
    table = re.search(r"(?m)(^\|.*\n)+", page.partition(f"\n## Filters on {section}\n")[2])[0]
    rows = re.findall(r"(?m)^\| (?!own)([^|]+) \|.*\| ([\d.]+)x \|", table)
    return {name: float(ratio) for name, ratio in rows}


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="12" fill="{colour}"/>'


names = [*ratios("CUDA")]
width, height = LEFT + UNIT * LONGEST + 90, TOP + ROW * len(names) + 20
parts = [
    text(
        10, 20, "Times quicker at 3840x2160: than NPP, CuPy or PyTorch, and than OpenCV on the CPU"
    )
]
parts += [text(LEFT - 8, TOP + ROW * row + 17, name, "end") for row, name in enumerate(names)]
for place, (section, (label, colour)) in enumerate(SERIES.items()):
    parts += [bar(LEFT + 90 * place, 30, 12, colour), text(LEFT + 90 * place + 17, 40, label)]
    for name, ratio in ratios(section).items():
        y, length = TOP + ROW * names.index(name) + 13 * place, UNIT * min(ratio, LONGEST)
        figure = f"{ratio:g}x" + " (cut off)" * (ratio > LONGEST)
        parts += [bar(LEFT, y, length, colour), text(LEFT + length + 4, y + 10, figure)]
parts.append(f'<path d="M{LEFT + UNIT} {TOP - 3}V{height - 18}" stroke="#222"/>')
parts.append(text(LEFT + UNIT, height - 5, "as quick", "middle"))
(DOCS / "pictures" / "speed.svg").write_text(
    f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
    'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="#fff"/>\n'
    + "\n".join(parts)
    + "\n</svg>\n",
    "utf-8",
)
