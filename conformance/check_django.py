"""A Django site on PostgreSQL, under uvicorn, with the `asgiref` tuning option."""

import asyncio
import threading
import urllib.parse

import django
import httpx
import uvicorn
from asgiref import sync
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.db import connection, transaction
from django.http import HttpRequest, JsonResponse
from django.urls import path

import reactorloop
from conformance import services
from reactorloop._tuning.asgiref import patch

REQUEST_COUNT = 60
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
]


def query_value(sql: str, *parameters: object) -> object:
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)
        return cursor.fetchone()[0]


def insert_number(request: HttpRequest, number: int) -> JsonResponse:
    """Insert `number` in a transaction, which is rolled back if `number` is odd."""
    inherited_connection = connection.connection is not None
    with transaction.atomic():
        query_value("INSERT INTO numbers VALUES (%s) RETURNING 0", number)
        nested_pid = sync.async_to_sync(get_backend_pid)()
        transaction.set_rollback(number % 2 == 1)
    return JsonResponse(
        {
            "inherited_connection": inherited_connection,
            "pids": [nested_pid, query_value("SELECT pg_backend_pid()")],
            "thread": threading.current_thread().name,
        }
    )


async def get_backend_pid() -> object:
    return await sync.sync_to_async(query_value)("SELECT pg_backend_pid()")


urlpatterns = [path("<int:number>", insert_number)]


async def send_requests() -> list[dict]:
    port = services.find_free_port()
    config = uvicorn.Config(get_asgi_application(), port=port, lifespan="off", log_level="error")
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve())
    while not server.started:
        assert not serving.done()
        await asyncio.sleep(0.01)
    limits = httpx.Limits(max_connections=8)
    async with httpx.AsyncClient(limits=limits, timeout=20, trust_env=False) as client:
        urls = [f"http://{services.HOST}:{port}/{number}" for number in range(REQUEST_COUNT)]
        responses = await asyncio.gather(*map(client.get, urls))
    server.should_exit = True
    await serving
    return [response.raise_for_status().json() for response in responses]


def test_each_request_has_its_own_connection_and_transaction() -> None:
    with services.run_postgres() as postgres:
        url = urllib.parse.urlsplit(postgres.url)
        database = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": "postgres",
            "USER": url.username,
            "HOST": url.hostname,
            "PORT": url.port,
            "CONN_MAX_AGE": 60,  # Django then leaves a request's connection open on its thread.
            "OPTIONS": {"sslmode": "disable"},
        }
        settings.configure(
            ALLOWED_HOSTS=[services.HOST],
            DATABASES={"default": database},
            MIDDLEWARE=MIDDLEWARE,
            ROOT_URLCONF=type("Routes", (), {"urlpatterns": urlpatterns}),
        )
        django.setup()
        with connection.cursor() as cursor:
            cursor.execute("CREATE TABLE numbers (number int)")
        undo = patch(sync)
        results = reactorloop.run(send_requests())
        undo()
        committed = query_value("SELECT array_agg(number ORDER BY number) FROM numbers")
        connection.close()
    assert committed == list(range(0, REQUEST_COUNT, 2))
    assert all(result["thread"].startswith("asgiref-") for result in results)
    assert not any(result["inherited_connection"] for result in results)
    assert all(len(set(result["pids"])) == 1 for result in results)
    assert len({result["pids"][0] for result in results}) == REQUEST_COUNT
