"""`logits` of rows that are padded on the right."""

import jax
import numpy as np
import pytest

import jetjax
from tests.helpers import golden_model, ids

ROWS = np.array([ids(8), [*ids(6), -100, 10**6], [0] * 8])


@pytest.mark.parametrize("family", ["sdar", pytest.param("llada", marks=pytest.mark.slow)])
def test_a_padded_row_gives_what_it_gives_alone(family):
    params = golden_model(family)
    padded = jetjax.logits(params, ROWS, lengths=[8, 6, 0])
    for row, length in enumerate((8, 6)):
        [alone] = jetjax.logits(params, ROWS[row : row + 1, :length])
        np.testing.assert_allclose(padded[row, :length], alone, atol=1e-3)
    assert not np.asarray(padded)[1, 6:].any()
    assert not np.asarray(padded)[2].any()


@pytest.mark.slow
def test_lengths_work_under_jit_and_grad(sdar):
    def total(params, rows, lengths):
        return jetjax.logits(params, rows, lengths=lengths).sum()

    got = jax.jit(jax.grad(total))(sdar, ROWS[1:], np.array([6, 0]))
    expected = jax.grad(total)(sdar, ROWS[1:2, :6], None)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-3 * np.abs(other).max())


@pytest.mark.parametrize(
    ("lengths", "cause"),
    [
        ([8, 6], "each of the 3 rows"),
        ([8.0, 6, 0], "not float64"),
        ([9, 6, 0], "from 0 to 8, not 9"),
        ([8, 7, 0], "token id -100 is out of range"),
    ],
)
def test_wrong_lengths_are_refused(sdar, lengths, cause):
    with pytest.raises(ValueError, match=cause):
        jetjax.logits(sdar, ROWS, lengths=lengths)
