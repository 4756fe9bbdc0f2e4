"""Name resolution. It has a dedicated pool unless the program sets a default executor."""

__lazy_modules__ = ["typing"]

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from .._pool.offload import OffloadMethods


class ResolverMethods(OffloadMethods):
    def _run_resolver[T](self, function: Callable[..., T], *args: object) -> asyncio.Future[T]:
        from .._pool.defaults import DefaultExecutor

        self._check_closed()
        default_executor = self._get_default_executor()
        executor = (
            default_executor.resolver_executor
            if isinstance(default_executor, DefaultExecutor)
            else None
        )
        return self.run_in_executor(executor, function, *args)

    async def getaddrinfo(
        self,
        host: bytes | str | None,
        port: bytes | str | int | None,
        *,
        family: int = 0,
        type: int = 0,
        proto: int = 0,
        flags: int = 0,
    ) -> Any:
        """Return `socket.getaddrinfo` of the arguments, computed on a worker thread.

        Cancelling drops a queued call. A running call finishes, and its result is discarded.

        Raises:
            socket.gaierror: `host` or `port` cannot be resolved.
        """
        function = self._getaddrinfo_debug if self._debug else socket.getaddrinfo
        return await self._run_resolver(function, host, port, family, type, proto, flags)

    async def getnameinfo(self, sockaddr: Any, flags: int = 0) -> tuple[str, str]:
        """Return `socket.getnameinfo(sockaddr, flags)`. Cancelling works as in `getaddrinfo`."""
        return await self._run_resolver(socket.getnameinfo, sockaddr, flags)
