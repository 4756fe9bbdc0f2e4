"""A Django site with the middleware of `django-admin startproject` and one synchronous view."""

from collections.abc import Callable

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import HttpRequest, JsonResponse
from django.urls import path

from ..measurement import HOST


def get_greeting(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"message": "Hello, world"})


urlpatterns = [path("", get_greeting)]


def create_app() -> Callable:
    settings.configure(
        ALLOWED_HOSTS=[HOST],
        SECRET_KEY="benchmark",
        ROOT_URLCONF=__name__,
        INSTALLED_APPS=[
            f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions", "messages")
        ],
        MIDDLEWARE=[
            "django.middleware.security.SecurityMiddleware",
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.middleware.common.CommonMiddleware",
            "django.middleware.csrf.CsrfViewMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
            "django.middleware.clickjacking.XFrameOptionsMiddleware",
        ],
    )
    return get_asgi_application()
