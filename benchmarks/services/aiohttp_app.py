"""An application on aiohttp's own server. Usage: python -m benchmarks.services.aiohttp_app PORT."""

import sys

from aiohttp import web

from ..measurement import HOST, raise_mmap_threshold
from .factories import create_loop
from .meter import METRICS_PATH, Meter

meter = Meter()


async def get_greeting(request: web.Request) -> web.Response:
    with meter["/"]:
        return web.json_response({"message": "Hello, world"})


async def get_metrics(request: web.Request) -> web.Response:
    return web.Response(body=await meter.finish_round())


if __name__ == "__main__":
    raise_mmap_threshold()
    app = web.Application()
    app.add_routes([web.get("/", get_greeting), web.get(METRICS_PATH, get_metrics)])
    web.run_app(app, host=HOST, port=int(sys.argv[1]), access_log=None, loop=create_loop())
