"""The docs' examples run, their links resolve, and the reference matches the code."""

import asyncio
import dataclasses
import inspect
import json
import re
from pathlib import Path
from unittest import mock

import pytest
from loop_helpers import STANDARD_LOOP, check_python_output, run_python

import reactorloop
from reactorloop import fs, hashing, testing, timers
from reactorloop._tuning.switch import OPTION_NAMES
from reactorloop.testing import plugin
from reactorloop.testing.plugin.settings import Settings

MODULES = reactorloop, fs, hashing, testing, timers
ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
EXAMPLES = {
    f"{name}-{number}": source
    for name, path in PAGES.items()
    if path.name != "frameworks.md"  # `make conformance` runs that page's examples.
    for number, source in enumerate(
        re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.M | re.S), 1
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, tmp_path):
    (tmp_path / "example.py").write_text(EXAMPLES[name], "utf-8")
    pytest_arguments = [
        "-m",
        "pytest",
        "--reactorloop",
        "-o",
        "asyncio_default_fixture_loop_scope=function",
    ]
    arguments = pytest_arguments if "def test_" in EXAMPLES[name] else ["-W", "error"]
    result = run_python(*arguments, "example.py", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout


def list_anchors(page):
    """Return the anchors that GitHub gives to the headings of `page`, which numbers repeats."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
    return slugs + [f"{slug}-{number}" for slug in slugs for number in range(1, slugs.count(slug))]


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    page, broken_links = PAGES[name], []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append((file, anchor))
    assert broken_links == []


def test_every_public_signature_can_be_inspected():
    """`inspect.signature` evaluates annotations, which may use `TYPE_CHECKING` imports."""
    objects = [getattr(module, name) for module in MODULES for name in module.__all__]
    classes = [value for value in objects if isinstance(value, type)]
    objects += [member for cls in classes for _, member in inspect.getmembers(cls)]
    signatures = {value: inspect.signature(value) for value in objects if inspect.isfunction(value)}
    assert "clock" in signatures[reactorloop.Loop.__init__].parameters


def read_reference(page_name):
    return (ROOT / "docs" / "reference" / f"{page_name}.md").read_text("utf-8")


def read_table(page_name, heading):
    """Map each code span in the first column of the tables under `heading` to the other cells."""
    sections = re.split(r"^#+ ", read_reference(page_name), flags=re.M)
    (text,) = [text for text in sections if text.startswith(f"{heading}\n")]
    rows = [row.split("|")[1:-1] for row in re.findall(r"^\| `.*", text, re.M)]
    return {
        key: [cell.strip() for cell in cells]
        for first_cell, *cells in rows
        for key in re.findall(r"`(.+?)`", first_cell)
    }


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_reference_has_every_public_name(module):
    names = {name for name in module.__all__ if not inspect.ismodule(getattr(module, name))}
    page = read_reference(module.__name__.rpartition(".")[2])
    assert names - set(re.findall(r"`(\w+)`", page)) == set()


def test_reference_has_every_member_that_the_loop_adds():
    names = {name for name in dir(reactorloop.Loop) if not name.startswith("_")}
    names -= {*dir(asyncio.SelectorEventLoop), *dir(STANDARD_LOOP), "slow_callback_duration"}
    page = read_reference("reactorloop")
    assert names - set(re.findall(r"(?:### Loop\.|- `)(\w+)", page)) == set()


def test_reference_has_every_environment_variable():
    paths = [ROOT / "setup.py", *Path(reactorloop.__path__[0]).rglob("*.py")]
    source = "".join(path.read_text("utf-8") for path in paths)
    variables = set(re.findall(r'"((?:REACTORLOOP|UV|PROMETHEUS)_[A-Z_]+|TMPDIR)"', source))
    table = read_table("environment", "At run time") | read_table("environment", "When building")
    assert {*table, "REACTORLOOP_LAUNCH"} == variables
    assert re.findall(r"`(\w+)`", table["REACTORLOOP_TUNE"][0]) == ["all", *OPTION_NAMES]


@pytest.mark.parametrize(
    "heading",
    [
        "python -m reactorloop",
        "reactorloop",
        "reactorloop dump",
        "reactorloop top",
        "reactorloop trace",
    ],
)
def test_reference_has_every_command_line_option_and_default(heading):
    if heading.startswith("python"):
        help_text = run_python("-m", "reactorloop", "--help").stdout
    else:
        source = "from reactorloop._observe.inspector.command import main; main()"
        help_text = check_python_output(source, arguments=[*heading.split()[1:], "--help"])
    option_pattern = r"-[-\w]+(?:, -[-\w]+)?"
    expected = {}
    for entry in re.split(r"^  (?=-)", help_text.partition("options:")[2], flags=re.M)[1:]:
        default = re.search(r"\(default:\s+(.*)\)", entry)
        expected[re.match(option_pattern, entry)[0]] = default[1] if default else ""
    del expected["-h, --help"]
    actual = {
        re.match(option_pattern, option)[0]: "".join(cells[:-1])
        for option, cells in read_table("command-line", heading).items()
    }
    assert actual == expected
    if heading == "reactorloop":
        commands = re.findall(r"^    (\w+)", help_text, re.M)
        assert re.findall(r"### reactorloop (\w+)", read_reference("command-line")) == commands


def test_reference_has_every_setting_and_fixture_of_the_pytest_plugin():
    parser = mock.Mock()
    plugin.pytest_addoption(parser)
    options = {call.args[0] for call in parser.getgroup().addoption.call_args_list}
    assert {option.partition("=")[0] for option in read_table("pytest", "Options")} == options
    keys = {call.args[0] for call in parser.addini.call_args_list}
    assert set(read_table("pytest", "Configuration")) == keys
    defaults = {field.name: f"`{field.default}`" for field in dataclasses.fields(Settings)}
    assert {key: cells[0] for key, cells in read_table("pytest", "The marker").items()} == defaults
    fixture_type = type(plugin.reactor_loop)
    fixtures = {name for name, value in vars(plugin).items() if isinstance(value, fixture_type)}
    assert set(read_table("pytest", "Fixtures")) == fixtures


SNAPSHOT_PROGRAM = """
    import asyncio, json, threading
    import reactorloop
    from reactorloop._observe.inspector.snapshot import take_snapshot

    async def main():
        loop, release_event = asyncio.get_running_loop(), threading.Event()
        loop.call_later(60, print)
        job = asyncio.create_task(asyncio.to_thread(release_event.wait))
        async with await loop.create_server(asyncio.Protocol, "127.0.0.1", 0):
            await asyncio.sleep(0)
            try:
                print(json.dumps(take_snapshot()))
            finally:
                release_event.set()
        await job

    with reactorloop.trace():  # A trace makes the loop record its running callback.
        reactorloop.run(main())
"""
JSON_TYPES = {"integer": int, "number": int | float, "string": str}


def check_schema(value, type_text, checked_names):
    """Check `value` against a Type cell of dump-json.md, and add each object's name to the set."""
    if value is None:
        assert type_text.endswith(" or null")
    elif type_text.startswith("array of "):
        assert isinstance(value, list)
        item_type = re.sub(r"^array of |, or null$", "", type_text)
        for item in value:
            check_schema(item, item_type, checked_names)
    elif link := re.match(r"\[(\w+)\]", type_text):
        table = read_table("dump-json", link[1])
        assert value.keys() == table.keys()
        checked_names.add(link[1])
        for key, (member_type, _) in table.items():
            check_schema(value[key], member_type, checked_names)
    else:
        assert isinstance(value, JSON_TYPES[type_text.removesuffix(" or null")])


def test_snapshot_matches_the_documented_schema():
    checked_names = set()
    check_schema(json.loads(check_python_output(SNAPSHOT_PROGRAM)), "[Process]", checked_names)
    assert checked_names == set(re.findall(r"^## (\w+)", read_reference("dump-json"), re.M))
