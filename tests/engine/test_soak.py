"""The short form of `make soak`."""

import pytest

from tests.soak import SHORT, soak


@pytest.mark.slow
def test_a_short_soak():
    counts = soak(800, SHORT, rounds=8)
    assert counts["compared"] > 50
    assert counts["preemptions"] > 100
