import pytest

from reactorloop import _core, hashing


@pytest.fixture
def libcrypto():
    """Skip a test of the native jobs. test_providers.py checks that libcrypto is found."""
    if _core.fetch_algorithm("sha256") is None:
        pytest.skip("libcrypto is not available")


@pytest.fixture(params=["libcrypto", "hashlib"])
def provider(request, monkeypatch):
    """Run the test on libcrypto, and on the `hashlib` fallback that FIPS mode also uses."""
    lookups = hashing._get_algorithm, hashing._get_hmac_algorithm
    if request.param == "hashlib":
        monkeypatch.setattr(_core, "fetch_algorithm", lambda name: None)
    for lookup in lookups:
        lookup.cache_clear()
    yield
    for lookup in lookups:
        lookup.cache_clear()
