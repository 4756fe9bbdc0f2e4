import pytest
from observe_helpers import create_sandbox


@pytest.fixture
def sandbox():
    with create_sandbox() as sandbox:
        yield sandbox
