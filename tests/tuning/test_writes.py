"""The `writes` option batches writes, unless the program chose for itself."""

import pytest
from tuning_helpers import run_program

PRELUDE = """
    import asyncio, os, socket, reactorloop

    async def is_batching():
        client, server = socket.socketpair()
        with server:
            _, writer = await asyncio.open_connection(sock=client)
            writer.write(b"x")
            buffered_size = writer.transport.get_write_buffer_size()
            writer.close()
            await writer.wait_closed()
            assert server.recv(2) == b"x"
        return buffered_size == 1
"""


@pytest.mark.parametrize(
    ("argument", "variable", "expected"),
    [(None, "", True), (False, "", False), (None, "0", False), (True, "0", True)],
)
def test_explicit_setting_overrides_the_option(argument, variable, expected):
    source = f"print(reactorloop.run(is_batching(), batch_writes={argument}))"
    output = run_program(
        PRELUDE, source, REACTORLOOP_TUNE="writes", REACTORLOOP_BATCH_WRITES=variable
    )
    assert output == f"{expected}\n"


@pytest.mark.parametrize(
    ("argument", "expected"), [(None, "False ('writes',) True\n"), (False, "False () False\n")]
)
def test_enabling_inside_a_running_loop(argument, expected):
    source = f"""
        async def main():
            print(await is_batching(), reactorloop.enable_tuning("writes"), await is_batching())

        reactorloop.run(main(), batch_writes={argument})
    """
    assert run_program(PRELUDE, source) == expected


def test_existing_loop_batches_from_its_next_run():
    source = """
        with asyncio.Runner(loop_factory=reactorloop.new_event_loop) as runner:
            print(runner.run(is_batching()))
            reactorloop.enable_tuning("writes")
            print(runner.run(is_batching()))
    """
    assert run_program(PRELUDE, source) == "False\nTrue\n"


@pytest.mark.posix("fork")
def test_batched_writes_are_sent_before_a_fork():
    source = """
        async def main():
            client, server = socket.socketpair()
            reactorloop.enable_tuning("writes")
            _, writer = await asyncio.open_connection(sock=client)
            writer.write(b"x")
            print(writer.transport.get_write_buffer_size())
            if os.fork() == 0:
                os._exit(0)
            os.wait()
            print(writer.transport.get_write_buffer_size())
            writer.close()
            server.close()

        reactorloop.run(main())
    """
    assert run_program(PRELUDE, source) == "1\n0\n"
