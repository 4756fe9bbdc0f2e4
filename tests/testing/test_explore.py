"""explore() finds races, and does nothing that a real loop could not do."""

import asyncio
import concurrent.futures
import functools
import re
import threading
import time

import anyio
import pytest
import races
from clock_helpers import needs_thread_states
from loop_helpers import (
    LARGE_PAYLOAD,
    BufferedCollectingProtocol,
    CollectingProtocol,
    DatagramCollectingProtocol,
    create_tcp_pair,
    create_udp_socket,
    open_protocol_connection,
    open_tls_pair,
    receive_bytes,
    wait_until,
)

import reactorloop
from reactorloop import hashing
from reactorloop.testing import Deadlock, explore
from reactorloop.testing.exploration.schedule import Kind, Point, choose_schedule

SHORT_DELAY_SECONDS = 0.002
MESSAGE = LARGE_PAYLOAD[:40]


def get_failure_note(main, error=Exception, **options):
    with pytest.raises(error) as caught:
        explore(main, **{"seed": 0} | options)
    return caught.value.__notes__[-1]


def collect_results(main, runs=20, **options):
    """Return the result of main() in each run."""
    results = []

    async def record_result():
        results.append(await main())

    explore(record_result, runs=runs, seed=0, **{"max_delay": SHORT_DELAY_SECONDS} | options)
    assert len(results) == runs
    return results


@needs_thread_states
@pytest.mark.parametrize("race", races.RACES)
def test_race_is_found_and_repeated_and_its_fix_passes(race):
    """Virtual time makes this independent of the load. conformance/races.py uses both clocks."""
    racy = functools.partial(race, False)
    explore(functools.partial(race, True), runs=10, seed=0, virtual_time=True)
    note = get_failure_note(racy, virtual_time=True)
    if race is races.check_job_completion_order:
        return  # its two threads also race without any perturbation, so no seed is certain
    assert re.search(r"It needs [12] of .*\n.*, at .*races.py:\d+", note), note
    seed = int(re.search(r"seed (\d+)", note)[1])
    assert f"seed {seed}." in get_failure_note(racy, runs=1, seed=seed, virtual_time=True)


def test_race_is_found_on_the_real_clock_behind_unrelated_calls():
    async def main():
        for _ in range(50):
            await asyncio.to_thread(int)
        loop, order = asyncio.get_running_loop(), []
        loop.call_later(0.001, order.append, 1)
        loop.call_later(0.001, order.insert, 1, 2)
        await asyncio.sleep(0.002)
        assert order == [1, 2]

    note = get_failure_note(main, AssertionError, seed=100, max_delay=SHORT_DELAY_SECONDS)
    heading, command, summary, perturbation = note.splitlines()
    run_number, seed = map(int, re.findall(r"\d+", heading))
    assert seed == 98 + run_number
    assert command == f"  explore(main, runs=1, seed={seed}, max_delay=0.002)"
    assert re.fullmatch(r"It needs 1 of that run's \d perturbations:", summary)
    assert perturbation.startswith("  the timer of list.insert ran before an earlier timer")
    assert f"at {__file__}:{main.__code__.co_firstlineno + 5}" in perturbation
    repeated_note = get_failure_note(main, runs=1, seed=seed, max_delay=SHORT_DELAY_SECONDS)
    assert repeated_note.splitlines()[-1] == perturbation


def test_swapped_timers_keep_their_deadlines():
    async def main():
        loop, order = asyncio.get_running_loop(), []
        timers = {loop.call_later(0.001, order.append, number) for number in range(3)}
        assert all(timer in timers for timer in list(timers))  # the hash is that of the deadline
        await asyncio.sleep(0.01)
        return tuple(order)

    orders = set(collect_results(main))
    assert len(orders) > 1
    assert {tuple(sorted(order)) for order in orders} == {(0, 1, 2)}


def test_timers_that_a_blocking_call_separates_keep_their_order():
    async def main():
        loop, order = asyncio.get_running_loop(), []
        loop.call_later(0.001, order.append, 1)
        time.sleep(0.02)
        loop.call_later(0.001, order.append, 2)
        await asyncio.sleep(0.002)
        return order

    assert collect_results(main, 8) == [[1, 2]] * 8


def test_timers_with_equal_deadlines_run_in_every_order():
    async def main():
        loop, order = asyncio.get_running_loop(), []
        for number in range(3):
            loop.call_at(1, order.append, number)
        await asyncio.sleep(2)
        return tuple(order)

    assert len(set(collect_results(main, 150, virtual_time=True))) == 6


def test_points_are_chosen_by_call_site_and_stably():
    rare, frequent, extra = (Point(Kind.TIMER, "", (("a.py", line),)) for line in range(3))
    counts = {rare: 1, frequent: 1000}
    schedules = [choose_schedule(counts, seed, 0.05).perturbations for seed in range(100)]
    assert sum(any(item.point == rare for item in items) for items in schedules) > 50
    assert all(0 < item.amount <= 0.05 for items in schedules for item in items)
    for seed, items in enumerate(schedules):
        with_extra = choose_schedule(counts | {extra: 1}, seed, 0.05).perturbations
        assert {item for item in with_extra if item.point != extra} <= set(items)


def test_note_says_when_the_schedule_is_not_the_cause():
    async def fail_in_run(run_number):
        calls.append(None)
        assert len(calls) != run_number

    calls = []
    assert "run 1 failed without any perturbation" in get_failure_note(lambda: fail_in_run(1))
    calls = []
    assert "The seed did not repeat it" in get_failure_note(lambda: fail_in_run(2))


def test_search_prefers_a_failure_that_repeats():
    async def main():
        calls.append(None)
        assert len(calls) != 2
        await races.check_equal_sleep_order(False)

    calls = []
    assert "It needs 1 of" in get_failure_note(main, virtual_time=True)


def test_time_is_real_unless_virtual_time_is_requested():
    async def measure_sleep(seconds):
        start_time = time.perf_counter()
        await asyncio.sleep(seconds)
        return time.perf_counter() - start_time

    assert min(collect_results(lambda: measure_sleep(0.02), 3)) > 0.019
    assert max(collect_results(lambda: measure_sleep(3600), 3, virtual_time=True)) < 3600


@needs_thread_states
def test_deadlock_is_detected_on_the_real_clock():
    with pytest.raises(Deadlock, match="1 task waits"):
        explore(lambda: asyncio.Event().wait())


@pytest.mark.parametrize("virtual_time", [False, True])
def test_callbacks_and_timers_keep_their_order_and_no_timer_is_early(virtual_time):
    async def main():
        loop, fired, steps, latencies = asyncio.get_running_loop(), [], [], []

        def record_timer(deadline):
            fired.append(deadline)
            latencies.append(loop.time() - deadline)
            for step in range(3):
                loop.call_soon(steps.append, (deadline, step))

        start_time = loop.time()
        deadlines = [start_time + number / 10_000 for number in range(1, 30)]
        for deadline in reversed(deadlines):
            loop.call_at(deadline, record_timer, deadline)
        await asyncio.sleep(0.004)
        assert fired == deadlines
        assert steps == [(deadline, step) for deadline in deadlines for step in range(3)]
        assert min(latencies) >= -1e-6
        return max(latencies)

    latencies = collect_results(main, virtual_time=virtual_time)
    assert len(set(latencies)) > 5
    assert not virtual_time or max(latencies) <= 3 * SHORT_DELAY_SECONDS  # at most three delays


def test_order_that_threads_establish_is_preserved():
    async def main():
        loop, order, first_is_done = asyncio.get_running_loop(), [], threading.Event()

        def post_first():
            for number in range(3):
                loop.call_soon_threadsafe(order.append, number)
            first_is_done.set()

        def post_second():
            first_is_done.wait()
            loop.call_soon_threadsafe(order.append, 3)

        await asyncio.gather(asyncio.to_thread(post_second), asyncio.to_thread(post_first))
        for executor_class in concurrent.futures.ThreadPoolExecutor, reactorloop.Executor:
            with executor_class(1) as executor:
                numbers = range(len(order), len(order) + 2)
                await asyncio.gather(
                    *(loop.run_in_executor(executor, order.append, number) for number in numbers)
                )
        return order

    assert collect_results(main) == [list(range(8))] * 20


@pytest.mark.parametrize("virtual_time", [False, True])
def test_callback_may_block_until_a_paused_thread_has_posted(virtual_time):
    async def main():
        loop, order = asyncio.get_running_loop(), []
        thread = threading.Thread(target=loop.call_soon_threadsafe, args=[order.append, "thread"])
        thread.start()
        thread.join()
        loop.call_soon(order.append, "loop")
        await asyncio.sleep(0)
        return order

    assert collect_results(main, 2, virtual_time=virtual_time) == [["thread", "loop"]] * 2


@pytest.mark.parametrize("call_on_thread", [asyncio.to_thread, anyio.to_thread.run_sync])
def test_jobs_finish_in_many_orders(call_on_thread):
    async def main():
        tasks = [asyncio.ensure_future(call_on_thread(int, number)) for number in range(3)]
        return tuple([await future for future in asyncio.as_completed(tasks)])

    assert len(set(collect_results(main, 16, max_delay=0.02))) > 2


@needs_thread_states
def test_native_job_is_delayed():
    async def main():
        await hashing.pbkdf2_hmac("sha256", b"password", b"salt", 1000)
        return asyncio.get_running_loop().time()

    assert len(set(collect_results(main, 6, virtual_time=True))) > 3


@pytest.mark.parametrize("protocol_class", [CollectingProtocol, BufferedCollectingProtocol])
def test_protocol_receives_every_byte_in_varying_pieces(protocol_class):
    class CountingProtocol(protocol_class):
        read_count = 0

        def data_received(self, data):
            self.read_count += 1
            super().data_received(data)

        def buffer_updated(self, nbytes):
            self.read_count += 1
            super().buffer_updated(nbytes)

    async def main():
        async with open_protocol_connection(CountingProtocol) as (protocol, peer):
            peer.send(MESSAGE)
            peer.close()
            await protocol.lost
        assert (protocol.data, protocol.events) == (MESSAGE, ["made", "eof", "lost"])
        return protocol.read_count

    assert set(collect_results(main, 40)) == {1, 2, len(MESSAGE)}


def test_sock_calls_transfer_every_byte():
    async def main():
        loop, (client, server) = asyncio.get_running_loop(), create_tcp_pair()
        with client, server:
            server.send(MESSAGE)
            first = await loop.sock_recv(client, 99)
            size = len(MESSAGE) - len(first) + 300_000
            _, rest = await asyncio.gather(
                loop.sock_sendall(server, LARGE_PAYLOAD[:300_000]), receive_bytes(client, size)
            )
        assert first + rest == MESSAGE + LARGE_PAYLOAD[:300_000]
        return len(first)

    assert len(set(collect_results(main))) > 1


def test_tls_tolerates_any_split(tls):
    client_context, server_context = tls.create_client_context(), tls.create_server_context()

    async def main():
        async with open_tls_pair(tls, client=client_context, server=server_context) as pair:
            client, server = pair
            server.transport.write(LARGE_PAYLOAD[:50_000])
            await wait_until(lambda: len(client.data) == 50_000)
        return client.data

    assert collect_results(main, 8) == [LARGE_PAYLOAD[:50_000]] * 8


def test_datagrams_stay_whole_and_in_order():
    async def main():
        loop = asyncio.get_running_loop()
        with create_udp_socket() as sender, create_udp_socket() as receiver:
            transport, protocol = await loop.create_datagram_endpoint(
                DatagramCollectingProtocol, sock=create_udp_socket()
            )
            for data in MESSAGE, b"second":
                sender.sendto(data, transport.get_extra_info("sockname"))
            sender.sendto(MESSAGE, receiver.getsockname())
            datagram = await loop.sock_recv(receiver, 99)
            await wait_until(lambda: len(protocol.received) == 2)
            transport.close()
        return [datagram, *(data for data, _ in protocol.received)]

    assert collect_results(main) == [[MESSAGE, MESSAGE, b"second"]] * 20


def test_keyboard_interrupt_ends_the_search_and_reports_the_seed():
    calls = []

    async def main():
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt

    assert "with seed 7." in get_failure_note(main, KeyboardInterrupt, seed=7)
    assert len(calls) == 2


def test_invalid_arguments_are_rejected():
    async def main():
        explore(main)

    for arguments, error, message in [
        ({"main": main()}, TypeError, r"not main\(\)"),
        ({"main": int}, TypeError, "async function"),
        ({"main": main, "runs": 0}, ValueError, "runs"),
        ({"main": main, "runs": 1.5}, TypeError, "integer"),
        ({"main": main, "seed": -1}, ValueError, "seed"),
        ({"main": main, "max_delay": 0}, ValueError, "max_delay"),
        ({"main": main}, RuntimeError, "running event loop"),
    ]:
        with pytest.raises(error, match=message):
            explore(**arguments)


def test_global_lock_works_on_the_loop_of_each_run():
    lock, loops = asyncio.Lock(), []

    async def hold_lock():
        async with lock:
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(hold_lock(), hold_lock())
        loops.append(asyncio.get_running_loop())

    explore(main, runs=3)
    assert len(set(loops)) == 3
