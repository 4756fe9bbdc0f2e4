"""The implementations that are measured: reactorloop's configurations, peers and references."""

import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable

DEFAULT = "reactorloop"
TUNED = "tuned"  # REACTORLOOP_TUNE=all, plus PathSendMiddleware on the file rows.
TUNED_WITHOUT_PATHSEND = "tuned_without_pathsend"
LIBUV = "libuv"  # reactorloop on the back end that macOS and the BSDs use.
CONFIGURATIONS = (DEFAULT, TUNED, TUNED_WITHOUT_PATHSEND, LIBUV)

PEER_LOOPS = ("asyncio", "uvloop", "zuvloop", "blazio", "rsloop", "rloop")
# aiofastnet replaces only a loop's transports, so on other rows it would duplicate uvloop.
NETWORK_PEERS = (*PEER_LOOPS, "aiofastnet")
# These loops buffer writes until the iteration ends, which only TUNED also does.
WRITE_BATCHING_PEERS = ("zuvloop", "blazio")
FILE_LIBRARIES = ("aiofiles", "anyio")
PEERS = (*NETWORK_PEERS, *FILE_LIBRARIES, "node")

# Each of these is a peer loop with the collector and switch interval set by hand.
MANUALLY_TUNED = {"manual_uvloop": "uvloop", "manual_zuvloop": "zuvloop"}
GRANIAN = "granian"
# A reference is reported, but is never selected as the best peer.
REFERENCES = {
    "c": "a C epoll server",
    "blocking": "the blocking call",
    "aiofiles_on_reactorloop": "aiofiles on reactorloop",
    "unobserved": "unobserved",
    "tenth": "a tenth of the size",
    "processes": "two processes",
}
NAMES = (*CONFIGURATIONS, *PEERS, *MANUALLY_TUNED, GRANIAN, *REFERENCES)

_USING_REACTORLOOP = (
    *CONFIGURATIONS,
    *("aiofiles_on_reactorloop", "unobserved", "tenth", "processes"),
)


def is_installed(name: str) -> bool:
    if name == "node":
        return shutil.which("node") is not None
    if name in CONFIGURATIONS or name in REFERENCES:
        return True
    return importlib.util.find_spec(MANUALLY_TUNED.get(name, name)) is not None


def configure_environment(name: str) -> None:
    """Set the environment variables of implementation `name`, for this process and its children.

    An inherited REACTORLOOP_TUNE replaces "all", and applies to the tuned configurations only.
    """
    options = os.environ.pop("REACTORLOOP_TUNE", "all")
    if name in (TUNED, TUNED_WITHOUT_PATHSEND):
        os.environ["REACTORLOOP_TUNE"] = options
    if name == LIBUV:
        os.environ["REACTORLOOP_BACKEND"] = "libuv"


def get_loop_factory(name: str) -> Callable:
    """Return the factory of the event loop on which implementation `name` runs."""
    if name == "aiofastnet":
        return importlib.import_module(name).loop_factory(get_loop_factory("uvloop"))
    if name in _USING_REACTORLOOP:
        module_name = "reactorloop"
    elif name in FILE_LIBRARIES and is_installed("uvloop"):
        module_name = "uvloop"
    elif name in PEER_LOOPS:
        module_name = name
    else:
        module_name = MANUALLY_TUNED.get(name, "asyncio")
    return importlib.import_module(module_name).new_event_loop
