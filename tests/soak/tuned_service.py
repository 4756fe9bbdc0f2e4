"""The FastAPI service of the tuning soak test. Its argument is a listening socket's descriptor."""

import asyncio
import hashlib
import socket
import sys

import uvicorn
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from fastapi import FastAPI
from pydantic import BaseModel

import reactorloop
from reactorloop._loop.tuning_state import active_options

app = FastAPI()


class Item(BaseModel):
    index: int
    tags: list[str]


@app.get("/models")
async def create_models():
    items = [Item(index=index, tags=["a", "b"]) for index in range(20)]
    await asyncio.sleep(0.05)
    return len(items)


@app.get("/cycle")
async def create_cycle():
    cycle = [b"x" * 20_000]
    cycle.append(cycle)
    return len(cycle)


@app.get("/login")
def derive_key():
    return len(hashlib.pbkdf2_hmac("sha256", b"password", b"salt", 1000))


@app.get("/thread")
async def call_on_thread():
    async with ThreadSensitiveContext():
        return await sync_to_async(len)("abc")


@app.get("/options")
async def get_active_options():
    return active_options


if __name__ == "__main__":
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=60))
    reactorloop.run(server.serve([socket.socket(fileno=int(sys.argv[1]))]))
