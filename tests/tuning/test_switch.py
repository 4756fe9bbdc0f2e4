"""The switch applies the requested options, and reverts them when the last loop stops."""

import os

import pytest
from tuning_helpers import run_program

LAZY_IMPORT_FLAGS = pytest.mark.parametrize(
    "flags", [(), ("-X", "lazy_imports=all")], ids=["eager", "lazy"]
)

# Mocks of the `gil` and `asgiref` options, which record each call in `calls`.
MOCK_OPTIONS = """
    import asyncio, os, sys, threading, types, warnings
    import reactorloop
    from reactorloop._loop.tuning_state import active_options

    calls = []

    def record_apply(module=None):
        calls.append("apply" if module is None else f"patch {module.VALUE}")
        return lambda: calls.append("undo")

    for name in "gil", "asgiref":
        mock = sys.modules[f"reactorloop._tuning.{name}"] = types.ModuleType(name)
        mock.enable = mock.patch = record_apply

    async def get_active_options():
        return list(active_options)
"""


@pytest.fixture
def mock_library(tmp_path):
    """Source code that makes a mock of `asgiref.sync` importable."""
    (tmp_path / "asgiref").mkdir()
    (tmp_path / "asgiref" / "__init__.py").touch()
    (tmp_path / "asgiref" / "sync.py").write_text("VALUE = 42\n")
    return f"sys.path.insert(0, {str(tmp_path)!r})\n"


def test_untuned_process_imports_no_tuning_module():
    source = """
        import asyncio, sys, reactorloop
        reactorloop.run(asyncio.sleep(0))
        print([name for name in sys.modules if "._tuning" in name])
    """
    assert run_program(source) == "[]\n"


@LAZY_IMPORT_FLAGS
def test_tuning_imports_no_library(flags):
    source = """
        import asyncio, sys, reactorloop
        from reactorloop._loop.tuning_state import active_options

        async def main():
            print(active_options[-4:])

        reactorloop.run(main())
        libraries = "anyio", "asgiref", "hashlib"
        print([name for name in sys.modules if name.endswith(libraries)])
    """
    output = run_program(source, flags=flags, REACTORLOOP_TUNE="all")
    assert output == "['writes', 'anyio', 'asgiref', 'hashlib']\n[]\n"


def test_variable_is_read_for_the_first_loop():
    source = """
        os.environ["REACTORLOOP_TUNE"] = " writes, gil,"
        assert calls == []
        assert reactorloop.run(get_active_options()) == ["gil", "writes"]
        os.environ["REACTORLOOP_TUNE"] = "asgiref"
        assert reactorloop.run(get_active_options()) == ["gil", "writes"]
        print(active_options, calls[-1])
    """
    assert run_program(MOCK_OPTIONS, source) == "[] undo\n"


@pytest.mark.parametrize(
    ("call", "variable", "expected"),
    [
        ("new_event_loop()", "gil,jit", "REACTORLOOP_TUNE: unknown tuning option 'jit'"),
        ("enable_tuning('gil')", "1", "REACTORLOOP_TUNE: unknown tuning option '1'"),
        ("enable_tuning('gil', 'GC')", "", "enable_tuning(): unknown tuning option 'GC'"),
        ("enable_tuning('gil', ['gc'])", "", "must be a str, got ['gc']"),
    ],
)
def test_invalid_option_raises_each_time_and_changes_nothing(call, variable, expected):
    source = f"""
        for _ in range(2):
            try:
                reactorloop.{call}
            except (TypeError, ValueError) as error:
                print(error)
        assert (calls, active_options, os.environ["REACTORLOOP_TUNE"]) == ([], [], {variable!r})
    """
    assert run_program(MOCK_OPTIONS, source, REACTORLOOP_TUNE=variable).count(expected) == 2


def test_calls_accumulate_and_return_the_options_that_took_effect():
    source = """
        sys.modules["reactorloop._tuning.gil"].enable = lambda: None
        print(reactorloop.enable_tuning("gil", "asgiref"))
        print(reactorloop.enable_tuning("writes"))
        print(reactorloop.run(get_active_options()))
    """
    assert run_program(MOCK_OPTIONS, source) == "('asgiref',)\n('writes',)\n['writes', 'asgiref']\n"


def test_each_run_applies_and_reverts_once():
    source = """
        loop = reactorloop.new_event_loop()
        finders = list(sys.meta_path)
        reactorloop.enable_tuning("gil", "asgiref")
        for _ in range(1000):
            assert loop.run_until_complete(get_active_options()) == ["gil", "asgiref"]
            assert active_options == []
        loop.close()
        print(calls == ["apply", "undo"] * 1000, sys.meta_path == finders)
    """
    assert run_program(MOCK_OPTIONS, source) == "True True\n"


def test_closing_a_loop_that_never_ran_reverts():
    source = """
        reactorloop.new_event_loop().close()
        print(calls)
    """
    assert run_program(MOCK_OPTIONS, source, REACTORLOOP_TUNE="gil") == "['apply', 'undo']\n"


def test_options_stay_applied_until_the_last_loop_stops():
    source = """
        async def main():
            reactorloop.enable_tuning("gil")
            await asyncio.to_thread(reactorloop.run, asyncio.sleep(0))
            print(calls)

        reactorloop.run(main())
        print(calls[:2])
    """
    assert run_program(MOCK_OPTIONS, source) == "['apply']\n['apply', 'undo']\n"


def test_loops_on_several_threads_always_run_tuned():
    source = """
        async def check_applied():
            assert calls[-1] == "apply"

        def run_repeatedly():
            with asyncio.Runner(loop_factory=reactorloop.new_event_loop) as runner:
                for _ in range(300):
                    runner.run(check_applied())

        sys.setswitchinterval(1e-6)
        threads = [threading.Thread(target=run_repeatedly) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        print(calls == ["apply", "undo"] * (len(calls) // 2), active_options)
    """
    assert run_program(MOCK_OPTIONS, source, REACTORLOOP_TUNE="gil") == "True []\n"


def test_loop_is_usable_after_an_option_raises():
    source = """
        loop = reactorloop.new_event_loop()
        loop.call_soon(loop.stop)
        loop.run_forever()
        sys.modules["reactorloop._tuning.gil"].enable = lambda: 1 / 0
        try:
            loop.run_forever()
        except ZeroDivisionError:
            print(loop.is_running())
        loop.close()
    """
    assert run_program(MOCK_OPTIONS, source, REACTORLOOP_TUNE="gil") == "False\n"


@LAZY_IMPORT_FLAGS
@pytest.mark.parametrize("is_imported_first", [True, False])
def test_library_is_patched_whenever_it_is_imported(mock_library, is_imported_first, flags):
    source = f"""
        from importlib.machinery import SourceFileLoader

        def import_library():
            import asgiref.sync
            assert type(asgiref.sync.__loader__) is SourceFileLoader
            assert asgiref.sync.__spec__.loader is asgiref.sync.__loader__

        async def main():
            import_library()
            print(calls)

        if {is_imported_first}:
            import_library()
        reactorloop.run(main())
        print(calls[-1])
    """
    output = run_program(
        MOCK_OPTIONS, mock_library, source, flags=flags, REACTORLOOP_TUNE="asgiref"
    )
    assert output == "['patch 42']\nundo\n"


def test_reloaded_library_is_patched_again(mock_library):
    source = """
        import importlib
        reactorloop.enable_tuning("asgiref")
        importlib.reload(importlib.import_module("asgiref.sync"))
        print(calls)
    """
    assert run_program(MOCK_OPTIONS, mock_library, source) == "['patch 42', 'undo', 'patch 42']\n"


def test_unsupported_release_warns_once(mock_library):
    source = """
        import asgiref.sync
        sys.modules["reactorloop._tuning.asgiref"].patch = lambda module: None
        with warnings.catch_warnings(record=True, action="always") as caught:
            print(reactorloop.enable_tuning("asgiref"), reactorloop.run(get_active_options()))
        [warning] = caught
        print(warning.category.__name__, "'asgiref'" in str(warning.message))
    """
    assert run_program(MOCK_OPTIONS, mock_library, source) == "() []\nRuntimeWarning True\n"


@pytest.mark.parametrize("start_method", ["spawn", "fork"] if hasattr(os, "fork") else ["spawn"])
def test_workers_are_tuned(tmp_path, start_method):
    (tmp_path / "worker.py").write_text(
        "import reactorloop\n"
        "from reactorloop._loop.tuning_state import active_options\n"
        "async def main():\n"
        "    print(active_options)\n"
        "def run_worker():\n"
        "    reactorloop.run(main())\n"
        "    print(active_options)\n"
    )
    source = f"""
        import multiprocessing, sys, reactorloop
        sys.path.insert(0, {str(tmp_path)!r})
        from worker import run_worker

        async def main():
            reactorloop.enable_tuning("writes")
            process = multiprocessing.get_context({start_method!r}).Process(target=run_worker)
            process.start()
            process.join()

        reactorloop.run(main())
    """
    assert run_program(source) == "['writes']\n[]\n"
