"""The launcher adds this directory to PYTHONPATH, so every child interpreter runs this module.

An interpreter that is too old for reactorloop, or that lacks the package, is left unchanged.
"""

import os
import sys


def _run_site_hooks():  # type: () -> None
    directory = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != directory]
    module = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # Import the sitecustomize that this module shadows.
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, module)
        _join_launch()


def _join_launch():  # type: () -> None
    try:
        from reactorloop._launcher.process import join_launch
    except (ImportError, SyntaxError):
        return
    join_launch()


_run_site_hooks()
