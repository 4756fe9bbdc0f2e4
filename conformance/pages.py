"""Writes measured results into the marked sections of the documentation."""

from collections.abc import Iterable, Sequence
from pathlib import Path


def format_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table, padded so that its columns align in a terminal."""
    lines = [[*map(str, row), *[""] * (len(heading) - len(row))] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines
    )


def replace_section(page: Path, name: str, content: str) -> None:
    start_marker, end_marker = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text().partition(start_marker)
    _, found, after = rest.partition(end_marker)
    if not found:
        raise LookupError(f"{page} has no section between {start_marker} and {end_marker}")
    page.write_text(f"{before}{start_marker}\n\n{content}\n\n{end_marker}{after}")
