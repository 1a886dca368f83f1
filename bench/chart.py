"""Draw the first table of docs/performance.md as docs/performance.svg: `python -m bench.chart`."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, WIDTH, STEP = 330, 400, 24


def at(ratio):
    return LEFT + WIDTH * math.log10(ratio) / 2


def main():
    table = (DOCS / "performance.md").read_text().split("\n\n| ")[1].split("\n\n")[0]
    rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    bottom, parts = 30 + STEP * len(rows), []
    for tick in (1, 3, 10, 30, 100):
        parts += [f'<path d="M{at(tick):.0f} 26V{bottom}" stroke="#dde2e9"/>']
        parts += [f'<text x="{at(tick):.0f}" y="{bottom + 16}" text-anchor="middle">{tick}×</text>']
    for n, (work, *_, ratio, target) in enumerate(rows):
        y, (got, wanted) = 32 + n * STEP, (float(re.match(r"[\d.]+", text)[0]) for text in (ratio, target))
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(work)}</text>',
            f'<path d="M{LEFT} {y}H{at(got):.0f}v16H{LEFT}" fill="{"#2563b8" if got >= wanted else "#c2410c"}"/>',
            f'<path d="M{at(wanted):.0f} {y - 2}v20" stroke="#1c2430" stroke-width="2"/>',
            f'<text x="{at(max(got, wanted)) + 6:.0f}" y="{y + 12}">{got:g}×</text>',
        ]
    size = f'viewBox="0 0 {LEFT + WIDTH + 50} {bottom + 26}" font-family="sans-serif" font-size="12" fill="#1c2430"'
    title = f'<text x="{LEFT}" y="16">Times the speed of the fastest peer. The mark is the target.</text>'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', '<rect width="100%" height="100%" fill="#fff"/>', title
    (DOCS / "performance.svg").write_text("\n".join([*head, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
