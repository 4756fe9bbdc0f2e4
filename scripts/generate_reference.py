"""Writes the API pages of docs/reference/ from the docstrings, which griffe parses.

griffe reads the source without importing it, so the extension need not be built. The script prints
each problem, and fails if there is any: a public name, parameter or attribute is undocumented or,
with --check, a page is stale.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
HEADER = "<!-- Generated from the docstrings by scripts/generate_reference.py. Do not edit. -->"
MODULE_NAMES = ["fs", "hashing", "integrations", "testing", "timers"]
# The types of public attributes that no module exports. They are on the package's page.
RESULT_TYPES = [
    "_observe.timeline.Event",
    "_observe.describe.Frame",
    "_observe.pending.PendingIO",
    "_observe.pending.PendingJob",
    "_observe.pending.PendingTimer",
]
# asyncio documents the other members of Loop. tests/test_docs.py checks that none is missing here.
LOOP_MEMBERS = (
    "backend run_until_idle pending statistics "
    "add_slow_callback_hook remove_slow_callback_hook set_slow_callback_hook"
).split()
LIST_TITLES = {"parameters": "Arguments", "raises": "Raises"}
LINE_LENGTH = 100

problems: list[str] = []


def is_mentioned(name: str, text: str) -> bool:
    """Return whether `name` occurs in a code span of the Markdown `text`."""
    return any(name in re.findall(r"\w+", span) for span in re.findall(r"`([^`]*)`", text))


def list_sections(definition: Any) -> list[Any]:
    return definition.docstring.parsed if definition.docstring else []


def list_items(sections: list[Any], kind: str) -> list[Any]:
    return [item for section in sections if section.kind.value == kind for item in section.value]


def format_item(label: str, description: str) -> str:
    return f"- `{label}`: {' '.join(description.split())}"


def render_sections(sections: list[Any]) -> Iterator[str]:
    """Yield the Markdown blocks of a docstring. `render_class` handles an Attributes section."""
    for section in sections:
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind == "returns":
            yield f"**Returns** {' '.join(section.value[0].description.split())}"
        elif kind in LIST_TITLES:
            yield f"**{LIST_TITLES[kind]}**"
            yield "\n".join(
                format_item(getattr(item, "name", item.annotation), item.description)
                for item in section.value
            )
        elif kind != "attributes":
            problems.append(f"cannot render a docstring section of kind {kind!r}")


def format_signature(prefix: str, function: Any) -> str:
    """Return a code block of `function`'s signature, with `prefix` in place of its name."""
    for parameter in function.parameters:
        if isinstance(parameter.default, griffe.ExprName):  # Show a constant's value.
            parameter.default = function.module[parameter.default.name].value
    signature = function.signature(name=prefix, return_type=False)
    if function.name != "__init__":
        signature += f" -> {function.returns}"
    # Protect every space with NUL, except those before a parameter, so that lines break only there.
    protected = re.sub(r",\0(?=\*|\w+:\0)", ", ", signature.replace(" ", "\0"))
    wrapped = textwrap.fill(
        protected,
        LINE_LENGTH,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return f"```py\n{wrapped.replace('\0', ' ')}\n```"


def check_parameters(function: Any, sections: list[Any]) -> None:
    """Require each parameter in the Args section or, if there is no such section, in the text."""
    names = [parameter.name for parameter in function.parameters if parameter.name != "self"]
    documented = [item.name for item in list_items(sections, "parameters")]
    if not documented:
        text = " ".join(section.value for section in sections if section.kind.value == "text")
        documented = [name for name in names if is_mentioned(name, text)]
    if documented != names:
        problems.append(f"{function.path} has the parameters {names}, but documents {documented}")


def render_function(function: Any) -> Iterator[str]:
    if not (sections := list_sections(function)):
        problems.append(f"{function.path} has no docstring")
    check_parameters(function, sections)
    keyword = "async def" if "async" in function.labels else "def"
    yield format_signature(f"{keyword} {function.name}", function)
    yield from render_sections(sections)


def render_class(definition: Any) -> Iterator[str]:
    if not (sections := list_sections(definition)):
        problems.append(f"{definition.path} has no docstring")
    if list_items(sections, "parameters"):  # Users do not construct the other classes.
        constructor = definition["__init__"]
        check_parameters(constructor, sections)
        yield format_signature(f"class {definition.name}", constructor)
    elif any(str(base).endswith(("Error", "Exception")) for base in definition.bases):
        yield f"```py\nclass {definition.name}({', '.join(map(str, definition.bases))})\n```"
    yield from render_sections(sections)

    names = LOOP_MEMBERS if definition.name == "Loop" else definition.all_members
    members = [definition[name] for name in names if not name.startswith("_")]
    descriptions = {item.name: item.description for item in list_items(sections, "attributes")}
    arguments = {item.name for item in list_items(sections, "parameters")}
    attributes = []
    for member in members:
        if member.is_attribute and member.name not in arguments:
            text = member.docstring.value if member.docstring else descriptions.get(member.name, "")
            if not text:
                problems.append(f"{member.path} is not documented")
            annotation = f": {member.annotation}" if member.annotation else ""
            attributes.append(format_item(member.name + annotation, text))
    if attributes:
        yield from ["**Attributes**", "\n".join(attributes)]
    for member in members:
        if member.is_function:
            yield f"### {definition.name}.{member.name}"
            yield from render_function(member)


def list_definitions(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the heading and definition of each class and function in `module.__all__`."""
    for name in map(str, module.exports):
        member = module[name]
        if member.is_module:
            if name not in MODULE_NAMES:
                yield from list_definitions(member, f"{name}.")
        elif not member.is_attribute:
            yield prefix + name, member
        elif not is_mentioned(name, module.docstring.value):
            # A function that a factory creates has no docstring in the source.
            problems.append(f"the docstring of {module.path} does not describe {name}")


def format_contents(headings: list[str]) -> str:
    """Return links to `headings`. GitHub numbers a repeated anchor, as of `trace` and `Trace`."""
    anchors = [heading.lower().replace(".", "") for heading in headings]
    links = []
    for index, (heading, anchor) in enumerate(zip(headings, anchors, strict=True)):
        repeat_count = anchors[:index].count(anchor)
        links.append(f"[`{heading}`](#{anchor}{f'-{repeat_count}' if repeat_count else ''})")
    return textwrap.fill(f"Contents: {', '.join(links)}", LINE_LENGTH, break_on_hyphens=False)


def render_page(module: Any, result_types: list[Any]) -> str:
    """Return the page of `module`: its functions, its classes, and then `result_types`."""
    definitions = sorted(list_definitions(module), key=lambda pair: (pair[1].is_class, pair[0]))
    definitions += [(definition.name, definition) for definition in result_types]
    contents = format_contents([heading for heading, _ in definitions])
    blocks = [HEADER, f"# {module.path}", module.docstring.value, contents]
    for heading, definition in definitions:
        render = render_class if definition.is_class else render_function
        blocks += [f"## {heading}", *render(definition)]
    return "\n\n".join(blocks) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare the pages, and write nothing")
    is_check = parser.parse_args().check
    package = griffe.load(
        "reactorloop",
        search_paths=[ROOT],
        try_relative_path=False,
        allow_inspection=False,
        resolve_aliases=True,
        resolve_external=False,
        docstring_parser="google",
        docstring_options={"returns_multiple_items": False, "returns_named_value": False},
    )
    pages = {"reactorloop": render_page(package, [package[path] for path in RESULT_TYPES])}
    pages |= {name: render_page(package[name], []) for name in MODULE_NAMES}
    for name, text in pages.items():
        path = ROOT / "docs" / "reference" / f"{name}.md"
        if not is_check:
            path.write_text(text, "utf-8", newline="\n")
        elif not path.exists() or path.read_text("utf-8") != text:
            problems.append(f"docs/reference/{name}.md is stale: run scripts/generate_reference.py")
    for problem in problems:
        print(problem)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
