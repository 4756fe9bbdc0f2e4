"""Tuning changes the whole process, so each test runs its program in a new interpreter."""

import textwrap

from loop_helpers import check_python_output

UNTUNED_ENVIRONMENT = {"REACTORLOOP_TUNE": "", "REACTORLOOP_BATCH_WRITES": ""}


def run_program(*sources, flags=(), **variables):
    """Run the concatenated `sources` with the environment `variables`, and return the output.

    The program must exit with status 0 and write nothing to standard error.
    """
    source = "".join(map(textwrap.dedent, sources))
    return check_python_output(
        source, "-W", "error", *flags, environment=UNTUNED_ENVIRONMENT | variables
    )
