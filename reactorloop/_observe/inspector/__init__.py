"""The inspector that REACTORLOOP_INSPECT starts, and the `reactorloop` command.

A request on the Unix socket is one line: "dump", "top SECONDS" or "trace SECONDS". The response is
JSON lines: `GREETING`, which shows that the GIL is available, the results, then `null`. A result
with the key "error" reports a failure.
"""

GREETING = {"reactorloop": 2}  # the protocol version
TRACE_RETENTION_SECONDS = 30
STUCK_THRESHOLD_SECONDS = 0.1
MAX_INTERVAL_SECONDS = 10  # the maximum SECONDS of a "top" request
