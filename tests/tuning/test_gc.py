"""The `gc` option defers unproductive collections, within limits on memory and time."""

import gc

import pytest
from tuning_helpers import run_program

from reactorloop._tuning.gc import IS_SUPPORTED
from reactorloop._tuning.memory_budget import MIB, MemoryBudget

needs_pacer = pytest.mark.skipif(not IS_SUPPORTED, reason="the option has no effect on this build")

PRELUDE = """
    import asyncio, gc, os, signal, sys, time, weakref
    import reactorloop

    DEFAULT_THRESHOLDS = gc.get_threshold()

    class Cycle:
        def __init__(self, size=0):
            self.cycle, self.buffer = self, b"x" * size

    def allocate_acyclic_objects():
        return [[index] for index in range(30_000)]

    def is_deferring():
        return gc.get_threshold()[0] > DEFAULT_THRESHOLDS[0]

    def count_collections():
        return sum(generation["collections"] for generation in gc.get_stats())

    def repeat_until(predicate, action=allocate_acyclic_objects):
        deadline = time.monotonic() + 30
        while not predicate():
            assert time.monotonic() < deadline, "timed out"
            action()

    def allocate_for(seconds):
        deadline = time.monotonic() + seconds
        repeat_until(lambda: time.monotonic() > deadline)

    def run_in_loop(function):
        async def main():
            function()

        reactorloop.run(main())
"""


def run_tuned(source, **options):
    return run_program(PRELUDE, source, REACTORLOOP_TUNE="gc", **options)


def test_option_is_reported_only_where_it_has_an_effect():
    output = run_program(PRELUDE, "print(reactorloop.enable_tuning('gc'))")
    assert output == ("('gc',)\n" if IS_SUPPORTED else "()\n")


@needs_pacer
@pytest.mark.parametrize("flags", [(), ("-X", "lazy_imports=all")], ids=["eager", "lazy"])
def test_unproductive_collections_stop_and_the_settings_are_restored(flags):
    source = """
        def allocates_without_collecting():
            count = count_collections()
            allocate_acyclic_objects()
            return count_collections() == count

        for _ in range(2):
            run_in_loop(lambda: repeat_until(allocates_without_collecting))
            print(is_deferring(), gc.callbacks, len(sys._current_frames()), gc.get_freeze_count())
    """
    assert run_tuned(source, flags=flags) == "False [] 1 0\n" * 2


@needs_pacer
def test_large_cycles_end_the_deferral_while_the_loop_is_blocked():
    source = """
        @run_in_loop
        def main():
            repeat_until(is_deferring)
            for cycle_count in range(400):
                if not is_deferring():
                    break
                Cycle(1 << 20)
                time.sleep(0.001)
            print(cycle_count)
    """
    assert int(run_tuned(source)) < 200


@needs_pacer
def test_growing_memory_forces_a_collection_below_the_default_threshold():
    source = """
        @run_in_loop
        def main():
            repeat_until(is_deferring)
            gc.collect()
            first_cycle = weakref.ref(Cycle())
            for _ in range(400):  # too few objects to reach the default threshold
                if first_cycle() is not None:
                    Cycle(1 << 20)
                    time.sleep(0.001)
            print(first_cycle())
    """
    assert run_tuned(source) == "None\n"


@needs_pacer
def test_garbage_is_finalized_under_constant_load():
    source = """
        @run_in_loop
        def main():
            repeat_until(lambda: gc.get_threshold()[0] > 30_000)
            finalizer = weakref.finalize(Cycle(), print, "finalized")
            repeat_until(lambda: not finalizer.alive)
    """
    assert run_tuned(source) == "finalized\n"


@needs_pacer
def test_idle_process_has_no_monitor_thread_and_no_timer():
    source = """
        @run_in_loop
        def main():
            repeat_until(is_deferring)
            repeat_until(lambda: len(sys._current_frames()) == 1, lambda: time.sleep(0.01))
            print(is_deferring(), len(reactorloop.get_running_loop().pending().timers))
    """
    assert run_tuned(source) == "False 0\n"


@needs_pacer
@pytest.mark.parametrize("is_set_before_run", [True, False])
@pytest.mark.parametrize("thresholds", [(700, 10, 10), (0, 10, 10), (2000, 20, 20)])
def test_thresholds_of_the_program_are_kept(thresholds, is_set_before_run):
    source = f"""
        if {is_set_before_run}:
            gc.set_threshold(*{thresholds})

        @run_in_loop
        def main():
            if not {is_set_before_run}:
                repeat_until(is_deferring)
                gc.set_threshold(*{thresholds})
            allocate_for(0.3)
            print(gc.get_threshold())

        print(gc.get_threshold())
    """
    assert run_tuned(source) == f"{thresholds}\n" * 2


@needs_pacer
def test_default_thresholds_that_the_program_sets_during_a_deferral_are_kept():
    source = """
        @run_in_loop
        def main():
            repeat_until(is_deferring)
            gc.set_threshold(*DEFAULT_THRESHOLDS)
            allocate_for(0.4)
            print(is_deferring())
    """
    assert run_tuned(source) == "False\n"


@needs_pacer
def test_deferred_threshold_that_the_program_saves_and_restores_does_not_persist():
    source = """
        @run_in_loop
        def main():
            repeat_until(is_deferring)
            saved_thresholds = gc.get_threshold()
            gc.set_threshold(0)
            time.sleep(0.3)
            gc.set_threshold(*saved_thresholds)

        print(is_deferring())
    """
    assert run_tuned(source) == "False\n"


@needs_pacer
def test_disable_and_freeze_are_kept():
    source = """
        @run_in_loop
        def main():
            repeat_until(is_deferring)
            gc.disable()
            frozen = weakref.ref(Cycle())
            gc.freeze()
            count = count_collections()
            repeat_until(lambda: not is_deferring())
            allocate_for(0.05)
            gc.collect()
            print(count_collections() - count, frozen() is not None)

        print(gc.isenabled(), gc.get_freeze_count() > 0)
    """
    assert run_tuned(source) == "1 True\nFalse True\n"


@needs_pacer
@pytest.mark.posix("fork")
def test_both_processes_pace_after_a_fork_that_does_not_warn():
    source = """
        @run_in_loop
        def main():
            repeat_until(is_deferring)
            if os.fork() == 0:
                print(is_deferring(), flush=True)
                run_in_loop(lambda: repeat_until(is_deferring))
                os._exit(0)
            print(os.wait()[1])
            repeat_until(is_deferring)
    """
    assert run_tuned(source) == "False\n0\n"


@needs_pacer
@pytest.mark.posix("setitimer")
def test_exception_from_a_signal_during_a_collection_is_not_lost():
    source = """
        heap = [[index] for index in range(500_000)]
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        @run_in_loop
        def main():
            gc.collect()  # so that the next collection runs no finalizer
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                gc.collect()
                time.sleep(1)
            except KeyboardInterrupt:
                print("interrupted")
    """
    assert run_tuned(source) == "interrupted\n"


@needs_pacer
def test_process_exits_cleanly_during_a_deferral():
    source = """
        reactorloop.enable_tuning("gc")
        repeat_until(is_deferring)
        print("exiting")
    """
    assert run_tuned(source) == "exiting\n"


def test_meter_totals_the_collections():
    from reactorloop._core import GcMeter

    meter = GcMeter()
    meter.alarm = lambda: "fired"
    gc.collect()
    gc.disable()
    gc.callbacks.append(meter)
    try:
        cycle = []
        cycle.append(cycle)
        del cycle
        collected_count = gc.collect(0) + gc.collect()
    finally:
        gc.callbacks.remove(meter)
        gc.enable()
    assert (meter.collection_count, meter.full_collection_count) == (2, 1)
    assert meter.collected_object_count == collected_count > 0
    assert (meter.alarm, meter.alarm_result) == (None, "fired")


def fill_until_refused(budget, resident_bytes):
    """Simulate deferrals that each grow memory to the limit. Return the final size."""
    while budget.begin_deferral(resident_bytes):
        while budget.record_usage(resident_bytes):
            resident_bytes += MIB
    return resident_bytes


@pytest.mark.parametrize("initial_bytes", [20 * MIB, 1000 * MIB])
def test_repeated_deferrals_cannot_exceed_the_memory_bound(initial_bytes):
    peak_bytes = fill_until_refused(MemoryBudget(), initial_bytes)
    assert initial_bytes + 30 * MIB < peak_bytes < 1.25 * initial_bytes + 64 * MIB


def test_budget_recovers_after_a_refill_or_growth_outside_deferrals():
    budget = MemoryBudget()
    peak_bytes = fill_until_refused(budget, 100 * MIB)
    budget.refill()
    assert budget.begin_deferral(peak_bytes)
    assert budget.begin_deferral(2 * fill_until_refused(budget, peak_bytes))


def test_unreadable_memory_prevents_a_deferral():
    assert not MemoryBudget().begin_deferral(None)
    assert not MemoryBudget().record_usage(None)
