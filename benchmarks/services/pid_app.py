"""An ASGI application that responds with the ID of the process that accepted the connection."""

import os
from collections.abc import Callable

from .meter import send_response


def create_app() -> Callable:
    async def send_pid(scope: dict, receive: Callable, send: Callable) -> None:
        await send_response(send, b"%d" % os.getpid())

    return send_pid
