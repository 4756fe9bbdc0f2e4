"""The pools that are used when the caller passes no executor. Each kind of work has its own."""

import concurrent.futures

from .. import _core
from .._cpython.system import register_at_fork
from .._cpython.threads import thread_pool_guard
from .executor import Executor
from .pool import Pool
from .sizes import get_configured_worker_count, get_default_worker_count

_SHARED_IDLE_TIMEOUT_SECONDS = 2

_shared: dict[str, Pool] = {}
register_at_fork(after_in_child=_shared.clear)


class DefaultExecutor(Executor):
    """A loop's default executor. DNS lookups have separate workers, so no backlog delays them."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="asyncio")
        self._resolver_executor: Executor | None = None

    @property
    def resolver_executor(self) -> Executor:
        """The executor for `getaddrinfo` and `getnameinfo`, which is created on first use."""
        if self._resolver_executor is None:
            self._resolver_executor = Executor(
                get_configured_worker_count(), thread_name_prefix="asyncio-lookup"
            )
        return self._resolver_executor

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        if self._resolver_executor is not None:
            self._resolver_executor.shutdown(wait, cancel_futures=cancel_futures)


def create_default_executor() -> concurrent.futures.Executor:
    """Return a `DefaultExecutor`, or a `ThreadPoolExecutor` if a tool has patched that class."""
    if thread_pool_guard.is_unpatched():
        return DefaultExecutor()
    return concurrent.futures.ThreadPoolExecutor(thread_name_prefix="asyncio")


def get_shared_pool(purpose: str) -> Pool:
    """Return the process-wide pool for `purpose`, which is "files" or "hashing"."""
    pool = _shared.get(purpose)
    if pool is None:
        max_workers = get_configured_worker_count()
        if max_workers is None:
            max_workers = get_default_worker_count() if purpose == "files" else _core.usable_cores()
        pool = Pool(f"reactorloop-{purpose}", max_workers, None, _SHARED_IDLE_TIMEOUT_SECONDS)
        pool = _shared.setdefault(purpose, pool)
    return pool


def get_pool(executor: Executor | None, purpose: str) -> Pool:
    """Return the pool of `executor`, or the process-wide pool for `purpose` if it is None."""
    if executor is None:
        return get_shared_pool(purpose)
    if not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a reactorloop.Executor or None, not {type(executor).__name__}"
        )
    return executor._pool
