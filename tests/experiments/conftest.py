from pathlib import Path

import pytest


@pytest.fixture
def show_result(request, capsys):
    """A function that prints a table or a trace, and saves the trace as SVG if requested."""

    def print_result(title, result, diagram_name=None):
        with capsys.disabled():
            print(f"\n\n{title}\n{'-' * len(title)}\n{result}")
        output_directory = request.config.getoption("--pictures")
        if diagram_name and output_directory:
            Path(output_directory).mkdir(parents=True, exist_ok=True)
            result.save(Path(output_directory, f"{diagram_name}.svg"))

    return print_result
