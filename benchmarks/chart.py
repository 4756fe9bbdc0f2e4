"""Draws each row's ratio to the best peer as an SVG bar chart with a logarithmic axis."""

import math
from xml.sax.saxutils import escape

from .implementations import TUNED
from .report import format_number
from .results import BEST_PEER, Result

WIDTH_PX, LEFT_MARGIN_PX, RIGHT_MARGIN_PX, TOP_MARGIN_PX, ROW_HEIGHT_PX = 900, 290, 150, 56, 24
FASTER_COLOUR, SLOWER_COLOUR, TEXT_COLOUR, GRID_COLOUR = "#2f7fc1", "#d1603d", "#222222", "#dddddd"
TITLE = "Tuned, to the best peer: median and range of the rounds"


def draw_text(x: float, y: float, content: str, anchor: str = "start", attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" {attributes}>{escape(content)}</text>'


def draw_line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" stroke="{colour}"/>'


def draw_chart(results: list[Result]) -> str:
    results = [result for result in results if result.resolve_baseline(BEST_PEER, TUNED)]
    all_ratios = [ratio for result in results for ratio in result.compute_ratios(BEST_PEER, TUNED)]
    min_exponent = math.floor(math.log2(min([0.5, *all_ratios])))
    max_exponent = math.ceil(math.log2(max([2, *all_ratios])))
    bottom = TOP_MARGIN_PX + ROW_HEIGHT_PX * len(results)

    def compute_x(ratio: float) -> float:
        fraction = (math.log2(ratio) - min_exponent) / (max_exponent - min_exponent)
        return LEFT_MARGIN_PX + (WIDTH_PX - LEFT_MARGIN_PX - RIGHT_MARGIN_PX) * fraction

    elements = [draw_text(WIDTH_PX / 2, 28, TITLE, "middle", 'font-weight="bold" font-size="15"')]
    for exponent in range(min_exponent, max_exponent + 1):
        x, colour = compute_x(2**exponent), GRID_COLOUR if exponent else TEXT_COLOUR
        elements.append(draw_line(x, TOP_MARGIN_PX - 6, x, bottom, colour))
        elements.append(draw_text(x, bottom + 18, f"{2**exponent:g}x", "middle"))
    for index, result in enumerate(results):
        y = TOP_MARGIN_PX + ROW_HEIGHT_PX * index + ROW_HEIGHT_PX // 2
        peer = result.resolve_baseline(BEST_PEER, TUNED)
        median = result.compute_median_ratio(peer, TUNED)
        ratios = result.compute_ratios(peer, TUNED)
        left, right = sorted((compute_x(1), compute_x(median)))
        elements += [
            draw_text(LEFT_MARGIN_PX - 12, y + 4, result.row.title.replace("`", ""), "end"),
            f'<rect x="{left:.1f}" y="{y - 8}" width="{right - left:.1f}" height="16" '
            f'fill="{FASTER_COLOUR if median >= 1 else SLOWER_COLOUR}"/>',
            draw_line(compute_x(min(ratios)), y, compute_x(max(ratios)), y, TEXT_COLOUR),
            draw_text(compute_x(max(1, *ratios)) + 8, y + 4, f"{format_number(median)}x {peer}"),
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH_PX} {bottom + 34}" '
            f'font-family="sans-serif" font-size="12" fill="{TEXT_COLOUR}">',
            '<rect width="100%" height="100%" fill="white"/>',
            *elements,
            "</svg>\n",
        ]
    )
