import pytest

from jetjax.engine import masks


@pytest.fixture(params=["waiting", "overlapped"])
def pace(request, monkeypatch):
    """A CPU always waits for the host, and a GPU mostly starts the next pass without it."""
    threshold = 0 if request.param == "waiting" else 2
    monkeypatch.setattr(masks, "WORTH_WAITING", dict.fromkeys(masks.WORTH_WAITING, threshold))
