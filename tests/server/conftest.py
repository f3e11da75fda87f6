import pytest

from tests.server.harness import running


@pytest.fixture(scope="session")
def server(sdar):
    with running(sdar, admin=True, max_queue=24) as own:
        yield own
