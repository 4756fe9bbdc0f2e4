"""Formats results as Markdown."""

import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from conformance.pages import format_table

from .implementations import (
    DEFAULT,
    GRANIAN,
    LIBUV,
    NAMES,
    REFERENCES,
    TUNED,
    TUNED_WITHOUT_PATHSEND,
)
from .results import BEST_MANUAL, BEST_PEER, Result
from .rows import GROUPS
from .runner import Settings
from .targets import MinRatio, compute_mean_ratio

TIME_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
MEMORY_UNITS = ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B"))
LIBRARIES = (
    *"aiohttp aiosqlite asgiref asyncpg django fastapi httptools httpx pydantic".split(),
    *"redis starlette uvicorn websockets".split(),
)
TITLE_SUFFIXES = {"cpu": " (CPU)", "p99": " (p99)"}


def format_number(value: float) -> str:
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def format_metric(result: Result, name: str | None, metric: str | None = None) -> str:
    metric = metric or result.row.metric
    if name in result.failures:
        return "failed"
    if (value := result.summarize_metric(name, metric)) is None:
        return ""
    if metric == "share":
        return f"{format_number(100 * value)}%"
    if metric == "full_collections":
        return f"{value:g}"
    if value == 0:
        return "0"
    units = MEMORY_UNITS if metric.endswith("memory") else TIME_UNITS
    unit_size, unit_name = next((unit for unit in units if value >= unit[0]), units[-1])
    return f"{format_number(value / unit_size)} {unit_name}"


def format_rate(result: Result, name: str | None, metric: str = "wall") -> str:
    seconds = result.summarize_metric(name, metric)
    return format_number(1 / seconds) if seconds else ""


def format_ratio(
    result: Result, baseline: str, subject: str = DEFAULT, metric: str | None = None
) -> str:
    """Return the median ratio and its spread, such as "1.20x (1.15 to 1.24)"."""
    if (ratio := result.compute_median_ratio(baseline, subject, metric)) is None:
        return ""
    text = f"{format_number(ratio)}x"
    if spread := result.compute_spread(baseline, subject, metric):
        text += f" ({' to '.join(map(format_number, spread))})"
    return text


def format_best_ratio(result: Result, subject: str = DEFAULT) -> str:
    """Return the ratio to the best peer or, on a row without peers, to the row's reference."""
    references = (name for name in result.samples if name in REFERENCES)
    baseline = result.resolve_baseline(BEST_PEER, subject) or next(references, None)
    ratio = baseline and format_ratio(result, baseline, subject)
    return f"{ratio} {REFERENCES.get(baseline, baseline)}" if ratio else ""


def format_floor(result: Result) -> str:
    return "; ".join(map(str, result.row.targets))


def format_floor_ratio(result: Result) -> str:
    """Return the ratio to the baseline of each target that requires a minimum ratio."""
    targets = [target for target in result.row.targets if isinstance(target, MinRatio)]
    return "; ".join(format_ratio(result, target.baseline) for target in targets)


def format_title(result: Result) -> str:
    return result.row.title + TITLE_SUFFIXES.get(result.row.metric, "")


TUNED_COLUMN = {"Tuned, to the best peer": partial(format_best_ratio, subject=TUNED)}
DEFAULT_COLUMN = {"Default, to the best peer": format_best_ratio}
SERVICE_COLUMNS = {
    **TUNED_COLUMN,
    "To manual tuning": partial(format_ratio, baseline=BEST_MANUAL, subject=TUNED),
    "To Granian": partial(format_ratio, baseline=GRANIAN, subject=TUNED),
    **DEFAULT_COLUMN,
}
COLUMNS_BY_GROUP = {
    "services": SERVICE_COLUMNS
    | {
        "Tuned, without the middleware": partial(
            format_ratio, baseline=BEST_PEER, subject=TUNED_WITHOUT_PATHSEND
        )
    },
    "latency": SERVICE_COLUMNS
    | {
        "Threads' throughput, tuned": partial(
            format_ratio, baseline=BEST_PEER, subject=TUNED, metric="compute_wall"
        )
    },
    "variations": {
        "Tuned, to the default": partial(format_ratio, baseline=DEFAULT, subject=TUNED),
        **TUNED_COLUMN,
    },
    "applications": {
        "Time": partial(format_metric, name=DEFAULT),
        "CPU": partial(format_metric, name=DEFAULT, metric="cpu"),
        "p99": partial(format_metric, name=DEFAULT, metric="p99"),
        **DEFAULT_COLUMN,
        **TUNED_COLUMN,
    },
}
BASIC_COLUMNS = {
    "reactorloop": partial(format_metric, name=DEFAULT),
    "Floor": format_floor,
    "To that baseline": format_floor_ratio,
    "To the best peer or reference": format_best_ratio,
    "On libuv, to uvloop": partial(format_ratio, baseline="uvloop", subject=LIBUV),
}
DETAILED_GROUPS = ("services", "latency", "variations")
DETAIL_COLUMNS = {
    "Requests/s": format_rate,
    "Threads' calls/s": partial(format_rate, metric="compute_wall"),
    "CPU": partial(format_metric, metric="cpu"),
    "In the collector": partial(format_metric, metric="collector"),
    "Median": partial(format_metric, metric="p50"),
    "p99": partial(format_metric, metric="p99"),
    "Peak memory": partial(format_metric, metric="peak_memory"),
    "Full collections": partial(format_metric, metric="full_collections"),
}


def format_compact_table(headings: list[str], lines: list[list[str]]) -> str:
    """Return a Markdown table without the columns whose cells are all empty."""
    columns = [column for column in zip(headings, *lines, strict=True) if any(column[1:])]
    headings, *lines = zip(*columns, strict=True)
    return format_table(headings, lines)


def select_results(group_name: str, results: dict[str, Result]) -> list[Result]:
    return [results[row.name] for row in GROUPS[group_name].rows if row.name in results]


def format_details(results: list[Result]) -> str:
    """Return a table of each row's metrics for the principal implementations."""
    lines = []
    for result in results:
        title = result.row.title
        for baseline in (TUNED, DEFAULT, BEST_PEER, BEST_MANUAL, GRANIAN):
            if name := result.resolve_baseline(baseline, TUNED):
                cells = [format_cell(result, name) for format_cell in DETAIL_COLUMNS.values()]
                lines.append([title, name, *cells])
                title = ""
    return format_compact_table(["Row", "Implementation", *DETAIL_COLUMNS], lines) if lines else ""


def format_summary(group_name: str, results: list[Result]) -> str:
    columns = {"Row": format_title} | COLUMNS_BY_GROUP.get(group_name, BASIC_COLUMNS)
    lines = [[format_cell(result) for format_cell in columns.values()] for result in results]
    sections = [format_compact_table(list(columns), lines)]
    if group_name in DETAILED_GROUPS:
        sections.append(format_details(results))
    missed_targets = [
        f"- {result.row.title}: {target}"
        for result in results
        for target in result.row.targets
        if target.is_met(result) is False
    ]
    if missed_targets:
        sections += ["Missed targets:", "\n".join(missed_targets)]
    return "\n\n".join(sections)


def format_all_implementations(group_name: str, results: list[Result]) -> str:
    lines = [
        [result.row.name, *(format_metric(result, name) for name in NAMES)] for result in results
    ]
    return format_compact_table(["Row", *NAMES], lines)


def format_groups(
    results: dict[str, Result], format_group: Callable[[str, list[Result]], str]
) -> str:
    sections = []
    for name, group in GROUPS.items():
        if group_results := select_results(name, results):
            sections += [f"## {group.title}", format_group(name, group_results)]
    return "\n\n".join(sections)


def format_headline(results: dict[str, Result]) -> str:
    """Return the geometric means of the groups that were measured whole, and the target counts."""
    outcomes = [
        target.is_met(result) for result in results.values() for target in result.row.targets
    ]
    comparisons = ((BEST_PEER, TUNED), (BEST_MANUAL, TUNED), (BEST_PEER, DEFAULT))
    lines = []
    for name in COLUMNS_BY_GROUP:
        group, group_results = GROUPS[name], select_results(name, results)
        if len(group_results) < len(group.rows):
            continue
        means = [compute_mean_ratio(group_results, *comparison) for comparison in comparisons]
        outcomes += [target.is_met(group_results) for target in group.targets]
        cells = [f"{format_number(mean)}x" if mean else "" for mean in means]
        if any(cells):
            lines.append([group.title, *cells, "; ".join(map(str, group.targets))])
    counts = (
        f"Targets: {outcomes.count(True)} met, {outcomes.count(False)} missed, "
        f"{outcomes.count(None)} not measured."
    )
    headings = ["Geometric mean", *TUNED_COLUMN, "To manual tuning", *DEFAULT_COLUMN, "Targets"]
    return f"{format_compact_table(headings, lines)}\n\n{counts}" if lines else counts


def capture_output(*command: object) -> str:
    return subprocess.check_output(command, text=True).strip()


def format_conditions(settings: Settings, missing_names: list[str]) -> str:
    installed = {
        package.name.lower(): package.version for package in importlib.metadata.distributions()
    }
    versions = [f"Python {platform.python_version()}"]
    versions += [f"{name} {installed[name]}" for name in NAMES + LIBRARIES if name in installed]
    if "node" not in missing_names:
        versions.append(f"Node.js {capture_output('node', '--version')[1:]}")

    cpu_info = Path("/proc/cpuinfo").read_text()
    model = cpu_info.partition("model name")[2].partition("\n")[0].strip("\t :")
    vector_set = next((name for name in ("avx512f", "avx2", "asimd") if name in cpu_info), "none")
    file_system = capture_output("df", "--output=fstype", settings.directory).split()[-1]
    kernel = ".".join(platform.release().split(".")[:2])
    lines = [
        f"Hardware: {len(os.sched_getaffinity(0))} CPUs, {model or platform.machine()} "
        f"(vector instructions: {vector_set}), Linux {kernel}, files on {file_system}",
        f"Versions: {', '.join(versions)}",
    ]
    if missing_names:
        lines.append(f"Skipped, because not installed: {', '.join(missing_names)}")
    overrides = {
        "--repeat": settings.round_count,
        "--seconds": settings.duration_seconds,
        "--quick": settings.quick,
        "REACTORLOOP_TUNE": os.environ.get("REACTORLOOP_TUNE"),
    }
    lines += [f"Run with `{name}={value}`" for name, value in overrides.items() if value]
    return "\n".join(f"- {line}" for line in lines)


def format_failures(results: dict[str, Result]) -> str:
    rows_by_failure: dict[tuple[str, str], list[str]] = {}
    for row_name, result in results.items():
        for failure in result.failures.items():
            rows_by_failure.setdefault(failure, []).append(f"`{row_name}`")
    return "\n".join(
        f"- {name} failed on {', '.join(row_names)}: `{reason}`"
        for (name, reason), row_names in rows_by_failure.items()
    )
