"""Blocking reads, busy-waiting and the demultiplexer, on the same sockets."""

import contextlib
import select
import socket
import threading
import time

import reactorloop

SOCKET_COUNT = 8


def read_blocking(sockets, received):
    """Block one thread in recv() on each socket. Return the thread and wake-up counts."""
    threads = [threading.Thread(target=lambda s=s: received.append(s.recv(1))) for s in sockets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return len(threads), len(received)


def read_busy_waiting(sockets, received):
    """Poll every socket repeatedly on one thread. Return the thread and poll counts."""
    poll_count = 0
    while len(received) < SOCKET_COUNT:
        for sock in sockets:
            poll_count += 1
            if select.select([sock], [], [], 0)[0]:
                received.append(sock.recv(1))
    return 1, poll_count


def read_demultiplexed(sockets, received):
    """Sleep on one thread until a socket is readable. Return the thread and wake-up counts."""

    def read_message(sock):
        received.append(sock.recv(1))
        loop.remove_reader(sock)

    with contextlib.closing(reactorloop.new_event_loop()) as loop:
        for sock in sockets:
            loop.add_reader(sock, read_message, sock)
        loop.run_until_idle()
        return 1, loop.statistics().callbacks


def test_waiting_strategies(show_result):
    def send_messages():
        for sender in senders:
            time.sleep(0.01)
            sender.send(b"x")

    readers, senders = zip(*(socket.socketpair() for _ in range(SOCKET_COUNT)), strict=True)
    table, results = [f"{'':18}{'threads':>8}{'wake-ups':>10}{'CPU':>10}"], {}
    for strategy in read_blocking, read_busy_waiting, read_demultiplexed:
        for sender_socket in senders:  # a warm-up run, so that import time is not measured
            sender_socket.send(b"x")
        strategy(readers, [])
        sender, received, start_time = (
            threading.Thread(target=send_messages),
            [],
            time.process_time(),
        )
        sender.start()
        thread_count, wakeup_count = results[strategy] = strategy(readers, received)
        sender.join()
        cpu_ms = (time.process_time() - start_time) * 1e3
        table.append(f"{strategy.__name__:18}{thread_count:8}{wakeup_count:10}{cpu_ms:7.1f} ms")
        assert received == [b"x"] * SOCKET_COUNT
    for sock in readers + senders:
        sock.close()

    show_result(f"1. Three strategies to wait for {SOCKET_COUNT} messages", "\n".join(table))
    assert results[read_blocking] == (SOCKET_COUNT, SOCKET_COUNT)
    assert results[read_busy_waiting][1] > 2 * SOCKET_COUNT
    assert results[read_demultiplexed] == (1, SOCKET_COUNT)
