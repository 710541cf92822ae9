"""Draws docs/performance.svg from the tables in docs/performance.md."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from bench import page

# A heading, a suite, and how the work of each row to show begins.
HEADLINES = [
    ("Against nginx sending the finished bytes", "http",
     ["stored tensor", "export as stored", "BF16", "Q4_K", "IQ2_XXS", "one eighth", "4 KiB"]),
    ("Against tensord's own rate for Q4_K", "quantized", ["4-bit"]),
    ("Against safetensors on a local file, and against nginx", "client", ["`load`"]),
]  # fmt: skip
WIDTH, LABEL_WIDTH, PLOT_WIDTH, ROW_HEIGHT = 860, 400, 400, 24
MET, MISSED, PLAIN, INK, GRID = "#3572b0", "#d9822b", "#9aa5b1", "#222", "#ddd"


@dataclass
class Bar:
    label: str
    ratio: float
    target: float | None
    is_missed: bool


def read_bars() -> dict[str, list[Bar]]:
    tables = page.read_tables()
    return {
        heading: [
            Bar(
                work.replace("`", ""),
                float(result.split()[0]),
                float(target) if target else None,
                "missed" in result,
            )
            for work, _, _, result, target in tables[suite]
            if work.startswith(tuple(starts))
        ]
        for heading, suite, starts in HEADLINES
    }


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def line(x: float, top: float, bottom: float, colour: str, width: int = 1) -> str:
    return f'<path d="M{x:.0f} {top:.0f}V{bottom:.0f}" stroke="{colour}" stroke-width="{width}"/>'


def draw_bar(bar: Bar, y: int, scale: float) -> Iterator[str]:
    yield text(LABEL_WIDTH - 8, y + 16, bar.label, 'text-anchor="end"')
    yield (
        f'<rect x="{LABEL_WIDTH}" y="{y + 4}" width="{bar.ratio * scale:.0f}" height="16" '
        f'fill="{MISSED if bar.is_missed else MET if bar.target else PLAIN}"/>'
    )
    if bar.target:
        yield line(LABEL_WIDTH + bar.target * scale, y + 1, y + 23, INK, 2)
    end = max(bar.ratio, bar.target or 0)
    yield text(LABEL_WIDTH + end * scale + 6, y + 16, f"{bar.ratio:.2f}")


def draw(groups: dict[str, list[Bar]]) -> Iterator[str]:
    bars = [bar for group in groups.values() for bar in group]
    halves = math.ceil(2 * max([1, *(bar.ratio for bar in bars)]))
    scale, bottom = 2 * PLOT_WIDTH / halves, (len(bars) + len(groups)) * ROW_HEIGHT + 12
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 52}" '
        f'font-family="sans-serif" font-size="13" fill="{INK}">'
    )
    yield '<rect width="100%" height="100%" fill="white"/>'
    for half in range(halves + 1):
        x = LABEL_WIDTH + half * scale / 2
        yield line(x, 8 + ROW_HEIGHT, bottom, "#999" if half == 2 else GRID)
        yield text(x, bottom + 16, f"{half / 2:g}", 'text-anchor="middle"')
    y = 8
    for heading, group in groups.items():
        yield text(8, y + 17, heading, 'font-weight="bold"')
        for bar in group:
            y += ROW_HEIGHT
            yield from draw_bar(bar, y, scale)
        y += ROW_HEIGHT
    legend = "tensord's rate divided by the peer's. Blue bars reach their target mark."
    yield text(WIDTH / 2, bottom + 40, legend, 'text-anchor="middle"')
    yield "</svg>"


def main() -> None:
    page.PAGE.with_suffix(".svg").write_text("\n".join(draw(read_bars())) + "\n")


if __name__ == "__main__":
    main()
