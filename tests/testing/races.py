"""A dozen classic races, as ordinary tests. Each passes when unperturbed on an idle machine.

With `fixed` true, each function is the corrected version, which passes under every schedule.
"""

import asyncio
import codecs
import contextlib
import threading

RACES = []


def register_race(function):
    RACES.append(function)
    return function


async def start_listener(handle_connection):
    listener = await asyncio.start_server(handle_connection, "127.0.0.1", 0)
    return listener, listener.sockets[0].getsockname()


@contextlib.asynccontextmanager
async def run_server(handle_client):
    """Yield a function that connects to the server. Leaving the block closes every connection."""
    writers, handlers = [], []

    async def handle_connection(reader, writer):
        writers.append(writer)
        handlers.append(asyncio.current_task())
        with contextlib.suppress(asyncio.CancelledError, ConnectionError):
            await handle_client(reader, writer)
        writer.close()

    async def open_connection():
        reader, writer = await asyncio.open_connection(*address)
        writers.append(writer)
        return reader, writer

    listener, address = await start_listener(handle_connection)
    try:
        yield open_connection
    finally:
        listener.close()
        for handler in handlers:
            handler.cancel()
        for writer in writers:
            writer.close()
        await asyncio.sleep(0)


async def echo_lines(reader, writer):
    while line := await reader.readline():
        writer.write(line)


@register_race
async def check_equal_sleep_order(fixed):
    config, loaded = {}, asyncio.Event()

    async def load_config():
        await asyncio.sleep(0.01)
        config["port"] = 80
        loaded.set()

    async def read_config():
        await (loaded.wait() if fixed else asyncio.sleep(0.01))
        assert "port" in config

    await asyncio.gather(load_config(), read_config())


@register_race
async def check_lost_update(fixed):
    account, lock = {"balance": 0}, asyncio.Lock() if fixed else contextlib.nullcontext()

    async def deposit_amount(delay_seconds):
        await asyncio.sleep(delay_seconds)
        async with lock:
            balance = account["balance"]
            await asyncio.sleep(0.001)
            account["balance"] = balance + 1

    await asyncio.gather(deposit_amount(0.001), deposit_amount(0.006))
    assert account["balance"] == 2


@register_race
async def check_sleep_instead_of_await(fixed):
    saved = []
    saving = asyncio.ensure_future(asyncio.to_thread(saved.append, "row"))
    await (saving if fixed else asyncio.sleep(0.008))
    assert saved == ["row"]


@register_race
async def check_job_completion_order(fixed):
    pages = []

    async def fetch_page(page_number):
        pages.append(await asyncio.to_thread(str, page_number))
        return str(page_number)

    returned = await asyncio.gather(fetch_page(1), fetch_page(2))
    assert (returned if fixed else pages) == ["1", "2"]


@register_race
async def check_test_and_set(fixed):
    cache, loads, lock = {}, [], asyncio.Lock() if fixed else contextlib.nullcontext()

    async def get_value(delay_seconds):
        await asyncio.sleep(delay_seconds)
        async with lock:
            if "key" not in cache:
                cache["key"] = await asyncio.to_thread(loads.append, "key")

    await asyncio.gather(get_value(0), get_value(0.005))
    assert loads == ["key"]


@register_race
async def check_thread_report_order(fixed):
    loop, progress, reported = asyncio.get_running_loop(), [], asyncio.Event()

    def report_progress():
        loop.call_soon_threadsafe(progress.append, "done")
        loop.call_soon_threadsafe(reported.set)

    thread = threading.Thread(target=report_progress)
    thread.start()
    await (reported.wait() if fixed else asyncio.sleep(0.005))
    actual = list(progress)
    await asyncio.to_thread(thread.join)
    assert actual == ["done"]


@register_race
async def check_message_framing(fixed):
    async with run_server(echo_lines) as open_connection:
        reader, writer = await open_connection()
        writer.write(b"hello\n")
        assert await (reader.readline() if fixed else reader.read(100)) == b"hello\n"


@register_race
async def check_split_characters(fixed):
    async def send_greeting(reader, writer):
        writer.write("A long greeting, with one café in it.".encode())

    decode = codecs.getincrementaldecoder("utf-8")().decode if fixed else bytes.decode
    async with run_server(send_greeting) as open_connection:
        (reader, _), text = await open_connection(), ""
        while chunk := await reader.read(100):
            text += decode(chunk)
    assert "café" in text


@register_race
async def check_accept_order(fixed):
    served = []

    async def record_request(reader, writer):
        served.append(await reader.readline())

    async def send_request(name, delay_seconds):
        await asyncio.sleep(delay_seconds)
        reader, writer = await open_connection()
        writer.write(name)
        await reader.read()

    async with run_server(record_request) as open_connection:
        await asyncio.gather(send_request(b"a\n", 0), send_request(b"b\n", 0.004))
    assert (sorted(served) if fixed else served) == [b"a\n", b"b\n"]


@register_race
async def check_order_across_connections(fixed):
    store = {}

    async def serve_store(reader, writer):
        while line := await reader.readline():
            writer.write(
                store.setdefault("key", line) if b"set" in line else store.get("key", b"\n")
            )

    async with run_server(serve_store) as open_connection:
        (acknowledgements, setter), (replies, getter) = (
            await open_connection(),
            await open_connection(),
        )
        setter.write(b"set\n")
        await (acknowledgements.readline() if fixed else asyncio.sleep(0.002))
        getter.write(b"get\n")
        assert await replies.readline() == b"set\n"


@register_race
async def check_reply_after_timeout(fixed):
    async def receive_reply(reader, reply):
        line = await reader.readline()
        if not (fixed and reply.done()):
            reply.set_result(line)

    async with run_server(echo_lines) as open_connection:
        (reader, writer), reply = (
            await open_connection(),
            asyncio.get_running_loop().create_future(),
        )
        receiving = asyncio.ensure_future(receive_reply(reader, reply))
        writer.write(b"ping\n")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(reply, 0.008)
        await receiving


@register_race
async def check_lost_wakeup(fixed):
    changed, state = asyncio.Condition(), {"ready": False}

    async def wait_until_ready():
        await asyncio.sleep(0.001)
        await asyncio.sleep(0.001)
        async with changed:
            await (changed.wait_for(lambda: state["ready"]) if fixed else changed.wait())

    async def notify_waiter():
        await asyncio.sleep(0.007)
        async with changed:
            state["ready"] = True
            changed.notify_all()

    await asyncio.gather(wait_until_ready(), notify_waiter())
