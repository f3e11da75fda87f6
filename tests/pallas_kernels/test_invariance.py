"""A row's bits depend neither on its neighbours nor on the size of its pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jetjax.model.rope import apply_rope
from jetjax.runtime.program import CUBLAS
from pallas_kernels import invariance, rejection, remask
from pallas_kernels.attention import (
    Layout,
    cut_tiles,
    mosaic,
    mosaic_short_spans,
    page_shapes,
    paged_attention,
    prepare_heads,
    segments,
)
from pallas_kernels.attention.layout import KEYS_PER_STEP
from pallas_kernels.attention.shared_prefixes import join_tiles
from pallas_kernels.matmul import Activation, matmul, tiling
from pallas_kernels.norm import add_and_norm, quantize_rows, to_float8
from pallas_kernels.routing import Rule, choose_experts
from tests.conftest import ON_GPU
from tests.pallas_kernels.cases import (
    VOCAB,
    block_causal,
    half_precision,
    in_float8,
    make_case,
    make_settings,
    mixed_batch,
    normal,
    on_kernels,
    on_mosaic,
    packed_weights,
    products,
)

COUNTS = (3, 16, 128, 640, 4096) if ON_GPU else (3, 12)


@pytest.fixture(autouse=True)
def products_in_order(monkeypatch):
    """Triton's interpreter multiplies tiles with NumPy, whose order depends on a row's place."""

    def multiply(left, right, dtype):
        return (left.astype(dtype)[:, :, None] * right.astype(dtype)[None]).sum(axis=1)

    monkeypatch.setattr(np, "matmul", multiply)


def assert_same_bits(got, expected, label):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        assert np.isfinite(theirs).all()
        assert theirs.any()
        np.testing.assert_array_equal(ours, theirs, err_msg=str(label))


def check_rows(function, rows, *shared, counts=COUNTS):
    """Runs `function(some_rows, *shared)` on the last few rows, for each count.

    So a row has another index, and other neighbours, in each run.
    """
    options = invariance.COMPILER_OPTIONS | CUBLAS  # As in the engine's programs.
    run, whole = jax.jit(function, compiler_options=options), None
    for count in sorted(counts, reverse=True):
        last = lambda tree, count=count: jax.tree.map(lambda a: np.asarray(a)[-count:], tree)  # noqa: E731
        got = run(last(rows), *shared)
        whole = got if whole is None else whole
        assert_same_bits(got, last(whole), f"{count} rows")


def test_a_fixed_point_sum_is_accurate_in_any_order():
    rng = np.random.default_rng(0)
    terms = np.float32(np.exp(rng.normal(0, 6, (4, 150_000))) * [[1], [1e-20], [-1e20], [0]])
    got = invariance.fixed_point_sum(terms)
    np.testing.assert_allclose(got[:, 0], np.float64(terms).sum(axis=1), rtol=3e-7)
    np.testing.assert_array_equal(invariance.fixed_point_sum(rng.permutation(terms, axis=1)), got)
    faults = np.float32([[1, np.nan], [1, np.inf], [1, -np.inf], [np.inf, -np.inf]])
    expected = [np.nan, np.inf, -np.inf, np.nan]
    np.testing.assert_array_equal(invariance.fixed_point_sum(jnp.asarray(faults))[:, 0], expected)
    gradient = jax.grad(lambda x: invariance.fixed_point_sum(x * x)[0])(np.float32([1, 2]))
    assert gradient.tolist() == [2, 4]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rope_in_xla_rounds_once_whichever_product_is_fused(dtype):
    heads, angles = normal((4096, 1, 4, 128), dtype), normal((4096, 64), "float32", 100)
    cos_sin = jnp.stack([jnp.cos(angles), jnp.sin(angles)])
    cos, sin = np.float64(jax.lax.reduce_precision(cos_sin, 8, 12))[:, :, None, None]
    first, second = np.split(np.float64(heads), 2, axis=-1)
    exact = np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    assert_same_bits(jax.jit(apply_rope)(heads, cos_sin), np.float32(exact).astype(dtype), dtype)


def test_fixed_blocks_give_every_row_its_result(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    rows, scales = np.float32(np.arange(900).reshape(300, 3)), np.float32(np.arange(300))
    got = invariance.in_fixed_blocks(lambda x, s: x * s[:, None] + len(x), rows, scales)
    np.testing.assert_array_equal(got, rows * scales[:, None] + 256)


@pytest.mark.skipif(ON_GPU, reason="needs simulated devices")
@pytest.mark.parametrize("rows", [3, 3001])  # One collective, and two with padding.
def test_a_sum_over_devices_takes_them_in_order(monkeypatch, rows):
    mesh, axes = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b")), ("a", "b")
    terms = np.float32(np.exp(np.random.default_rng(0).normal(0, 4, (4, rows, 33))))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    specs = {"in_specs": jax.P(axes), "out_specs": jax.P(axes), "check_vma": False}
    run = jax.jit(jax.shard_map(lambda x: invariance.device_sum(x, axes), mesh=mesh, **specs))
    in_order = terms[0] + terms[1] + terms[2] + terms[3]
    assert (in_order != terms[3] + terms[2] + terms[1] + terms[0]).any()
    np.testing.assert_array_equal(run(terms), np.broadcast_to(in_order, terms.shape))
    assert "all_reduce" not in run.lower(terms).as_text()


def test_segments_follow_one_another_and_stay_few():
    steps = np.arange(4096, dtype=np.int32)
    index = np.asarray(segments.segment_of(jnp.asarray(steps)))
    assert index.tolist() == [segments.segment_of(step) for step in steps.tolist()]
    starts = np.asarray(segments.first_step_of(jnp.arange(index[-1] + 1)))
    np.testing.assert_array_equal(np.searchsorted(starts, steps, "right") - 1, index)
    before = segments.segments_before(jnp.asarray(steps))
    np.testing.assert_array_equal(before, np.searchsorted(starts, steps))
    assert len(starts) <= 36


def test_a_tile_ends_where_a_branch_starts():
    displacement = np.int32([0] * 8 + [4] * 4 + [8] * 4 + [0] * 20)
    tiles = cut_tiles(jnp.int32([16, 0, 18]), jnp.arange(1, 37), 4, displacement, most_branches=2)
    assert tiles[tiles[:, 2] > 0].tolist() == [
        [0, 0, 8, 8],
        [0, 8, 4, 12],
        [0, 12, 4, 16],
        [2, 16, 16, 32],
        [2, 32, 2, 34],
        [2, 34, 2, 0],
    ]


@on_kernels
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 24, 448), {"split": True}),
        ((2, 40, 512), {"float8": True}),
        ((1, 24, 256), {"dtype": "float32", "activation": Activation(cap=3.0)}),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                ((1, 2560, 9728), {"split": True}),
                ((1, 2560, 9728), {"split": True, "float8": True}),
                ((1, 2816, 2112), {"split": True}),
                ((2, 9728, 2560), {}),
                ((1, 151_936, 256), {"dtype": "float32"}),
                # Mosaic leaves these two to cuBLAS.
                ((1, 10_001, 2560), {"dtype": "float32"}),
                ((1, 128, 2000), {"dtype": "float32"}),
            ]
        ),
    ],
)
def test_a_matmul(backend, monkeypatch, shape, options):
    dtype = half_precision(backend)
    options = {"dtype": dtype, "backend": backend} | options
    counts, float8 = (COUNTS if ON_GPU else (3, 128)), options.pop("float8", False)
    if not ON_GPU:  # Few programs, whose fetches differ in depth between the two counts.
        monkeypatch.setattr("pallas_kernels.matmul.count_cores", lambda: 2)
        monkeypatch.setattr("pallas_kernels.matmul.choose_splits", lambda *_: 3)
    rows, weights = normal((max(counts), shape[-1]), dtype), normal(shape, dtype, 0.05)

    def run(rows, weights):
        scales = ()
        if float8:
            (rows, weights), scales = zip(rows, weights, strict=True)
        return matmul(rows, weights, scales, **options).swapaxes(0, 1)

    if float8:
        rows, weights = to_float8(rows), to_float8(weights)
    check_rows(run, rows, weights, counts=counts)


@on_kernels
@pytest.mark.parametrize("parts", [1, 2])
def test_a_matmul_of_four_bits(backend, monkeypatch, parts):
    dtype, counts = half_precision(backend), COUNTS if ON_GPU else (3, 70)
    shape = (parts, 2560, 4224) if ON_GPU else (parts, 64 if backend == "mosaic" else 8, 2176)
    if not ON_GPU:
        monkeypatch.setattr("pallas_kernels.matmul.choose_splits", lambda *_: 2)

    def run(rows, weights):
        return matmul(rows, weights, dtype=dtype, backend=backend, split=True).swapaxes(0, 1)

    rows = normal((max(counts), shape[-1]), dtype)
    check_rows(run, rows, packed_weights(shape, dtype, 32), counts=counts)


def test_only_a_narrow_matmul_is_split():
    assert tiling.choose_splits(2560, 9728, 2, 132) > 1
    assert tiling.choose_splits(151_936, 2560, 2, 132) == 1


@on_kernels
@pytest.mark.parametrize("float8", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_grouped_matmul(backend, float8):
    dtype, counts = half_precision(backend), COUNTS[::2] if ON_GPU else COUNTS
    shape = (16, 2, 768, 2048) if ON_GPU else (3, 2, 32, 64)
    groups = np.random.default_rng(0).random((max(counts), shape[0])).argsort()[:, :2]
    rows = (normal((max(counts), shape[-1]), dtype), np.int32(groups))

    def run(rows, weights):
        return products(backend, rows[0], weights, rows[1], float8=float8)

    check_rows(run, rows, normal(shape, dtype, 0.05), counts=counts)


@on_kernels
@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 2, 96, 512), (16, 1, 512, 96), (16, 1, 2816, 704)])
def test_a_grouped_matmul_of_four_bits(backend, shape):
    counts = (32, 128, 256, 1536)  # Each has tiles of another height.
    groups = np.random.default_rng(0).random((max(counts), shape[0])).argsort()[:, :4]
    rows = (normal((max(counts), shape[-1]), "bfloat16"), np.int32(groups))

    def run(rows, weights):
        return products(backend, rows[0], weights, rows[1])

    check_rows(run, rows, packed_weights(shape, "bfloat16", 32), counts=counts)


@on_kernels
@pytest.mark.parametrize("features", [576, 2560])  # Mosaic leaves the first to XLA.
def test_the_norm_and_quantization(backend, features):
    dtype = half_precision(backend)

    def run(rows, scale):
        options = {"epsilon": 1e-6, "backend": backend}
        arguments = (rows[:, 0], rows[:, 1:].swapaxes(0, 1), scale)
        normed = [add_and_norm(*arguments, float8=each, **options) for each in (False, True)]
        return normed, quantize_rows(rows[:, 0], backend=backend)

    check_rows(run, normal((max(COUNTS), 3, features), dtype), normal((features,), dtype))


@on_kernels
def test_preparing_heads(backend):
    dtype, counts = half_precision(backend), COUNTS if ON_GPU else (1, 3)
    rows = (normal((max(counts), 4, 4, 128), dtype), normal((max(counts), 2, 64), "float32"))

    def run(rows, norms):
        (heads, rope), count = rows, len(rows[0])
        shapes = page_shapes((1, 4, 2, max(counts), 128), "float8_e4m3fn")
        pages = jax.tree.map(jnp.zeros_like, shapes)
        queries, pages = prepare_heads(
            heads, (*norms,), 1e-6, rope.swapaxes(0, 1), pages, jnp.arange(count), backend=backend
        )
        return queries, jax.tree.map(lambda each: jnp.moveaxis(each[0], 2, 0)[:count], pages)

    check_rows(run, rows, normal((2, 128), dtype), counts=counts)


@on_kernels
@pytest.mark.parametrize("biased", [False, True])
def test_choosing_experts(backend, biased):
    rule = Rule(8, True, *((8, 4) if biased else ()))
    run = functools.partial(choose_experts, rule=rule, backend=backend)
    bias = normal((128,), "float32", 0.1) if biased else None
    check_rows(run, normal((max(COUNTS), 128), "float32"), bias)


@pytest.mark.parametrize(
    "backend",
    ["triton-interpreted", *(pytest.param(b, marks=pytest.mark.gpu) for b in ("mosaic", "triton"))],
    indirect=True,
)
@pytest.mark.parametrize("top_k", [0, 20])
def test_sampling_with_a_threshold(backend, top_k):
    counts = (2, 16, 512) if ON_GPU else (1, 2)
    settings = make_settings(max(counts), temperature=0.8, top_k=top_k, top_p=0.9)
    search = functools.partial(remask.find_threshold, backend=backend)

    def run(rows, allowed):
        logits, settings = rows
        threshold = (remask.shortlist_threshold if top_k else search)(logits, allowed, settings)
        return remask.sample(logits, allowed, settings, threshold, backend=backend), threshold

    rows = (normal((max(counts), VOCAB), "float32", 2), settings)
    check_rows(run, rows, np.ones((1, VOCAB), np.int8), counts=counts)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["mosaic", "triton"], indirect=True)
def test_rejection_sampling(backend):
    drafts, target, _, allowed = mixed_batch([1] * 48, VOCAB)
    threshold = np.full(48, -np.inf, np.float32)
    rows = jax.tree.map(lambda a: a[:48], (drafts.tokens, drafts.probabilities, *target[:2]))

    def run(rows, allowed):
        (tokens, probabilities, logits, settings), threshold = rows
        own = rejection.Drafts(tokens, jnp.arange(len(tokens) + 1), probabilities)
        target = rejection.Target(logits, settings, threshold)
        return rejection.sample(own, target, None, allowed, backend=backend)

    check_rows(run, (rows, threshold), allowed.astype(np.int8), counts=(12, 48))


def attend_to_block(backend, case, block, *, before=0, displacement=0, neighbours=0, window=0):
    """Attention for a block of one sequence, in a pass that also holds the tokens `before` it.

    With `displacement`, the block is a branch that follows another state of it. `neighbours` is the
    number of tokens of another sequence, which come first.
    """
    (queries, pages, table, biases), (start, end) = case, block
    page_size = pages.shape[3]

    def as_branch(array):
        array, places = np.array(array), np.arange(start, end)
        own, moved = (
            (table[0, each // page_size], slice(None), slice(None), each % page_size)
            for each in (places, places + displacement)
        )
        array[moved], array[own] = array[own], array[moved]
        return array

    # Each token's position, `prefix_end`, `own_start`, `own_end` and displacement.
    tokens = [(p, p + 1, 0, 0, 0) for p in (*range(neighbours), *range(start - before, start))]
    tokens += [(p, end, 0, 0, 0) for p in range(start, end)]
    if window:
        tokens = [(p, 0, max(seen - window, 0), seen, 0) for p, seen, *_ in tokens]
    if displacement:
        own = (start + displacement, end + displacement)
        tokens += [(p, start, *own, displacement) for p in range(start, end)]
        pages = jax.tree.map(as_branch, pages)
    position, *bounds = np.int32(tokens + [(0, 0, 0, 0, 0)] * (-len(tokens) % 8)).T
    lengths = jnp.int32([neighbours, len(tokens) - neighbours])

    @jax.jit
    def run(queries, pages, bounds, biases):
        key_ends = jnp.maximum(bounds[0], bounds[2])
        tiles = cut_tiles(lengths, key_ends, queries.shape[2], bounds[3], most_branches=1)
        layout = Layout(jnp.asarray(table[::-1]), tiles, *bounds)
        return paged_attention(queries, pages, layout, biases, backend=backend)

    out = run(queries[position], pages, bounds, biases)
    return np.asarray(out)[len(tokens) - (end - start) : len(tokens)]


@on_kernels
@pytest.mark.parametrize(
    ("cache", "group", "head_dim", "page_size", "window"),
    [
        (None, 4, 64, 64, 0),
        *(
            pytest.param(*case, marks=() if ON_GPU else pytest.mark.slow)
            for case in [
                (None, 4, 128, 64, 0),
                (None, 3, 64, 16, 0),
                (None, 2, 128, 64, 100),
                (None, 2, 256, 64, 100),
                ("fp8", 4, 128, 64, 0),
                ("biased", 7, 128, 128, 0),
            ]
        ),
    ],
)
def test_attention(backend, monkeypatch, cache, group, head_dim, page_size, window):
    # The block straddles two segments.
    start, kv_heads = (4094, 4) if ON_GPU else (254, 1)
    dtype, width = half_precision(backend), (start + 200) // page_size
    queries = np.asarray(normal((start + 4, kv_heads, group, head_dim), dtype, 3))
    pages, biases = normal((2 * width, kv_heads, 2, page_size, head_dim), dtype), None
    if cache:
        (_, pages, _, biases), _ = in_float8(queries, pages, None, biased=cache == "biased")
    table = np.random.default_rng(0).permutation(2 * width).reshape(2, width).astype(np.int32)
    case = (queries, pages, table, biases)

    def attend(splits, long=False, **options):
        monkeypatch.setattr(f"pallas_kernels.attention.{backend}.count_splits", lambda *_: splits)
        monkeypatch.setattr(mosaic, "has_long_spans", lambda *_: long)
        monkeypatch.setattr(mosaic, "count_cores", lambda: 2)
        return attend_to_block(backend, case, (start, start + 4), window=window, **options)

    alone = attend(splits=8)
    passes = [{"splits": 1, "neighbours": 0, "before": 0}, {"splits": 1, "before": 4}]
    if backend == "mosaic":
        passes.append({"splits": 1, "long": True, "before": 20, "neighbours": 3})
    if not window:
        passes.append({"splits": 1, "displacement": 64 + 4})
    if ON_GPU:
        passes.append({"splits": 3, "before": 37, "neighbours": 70})
        passes.append({"splits": 8, "displacement": 0 if window else 4})
    for options in passes:
        assert_same_bits(attend(**options), alone, options)


@on_mosaic
@pytest.mark.parametrize(
    ("group", "head_dim", "page_size"),
    [
        (4, 64, 64),
        *(
            pytest.param(*c, marks=pytest.mark.gpu)
            for c in [(4, 128, 64), (7, 128, 16), (1, 64, 128)]
        ),
    ],
)
def test_a_shared_prefix_is_read_once_and_changes_no_bit(
    backend, monkeypatch, group, head_dim, page_size
):
    shared = 1920 if ON_GPU else 192  # The sequences' own keys cross the end of a segment.
    ends = shared + np.array([8, 132, 68, 72, 4])
    spans = [block_causal(end - n, end, 4) for end, n in zip(ends, (4, 8, 8, 4, 4), strict=True)]
    sizes = {"group": group, "head_dim": head_dim, "page_size": page_size}
    queries, pages, layout = make_case(spans, dtype="bfloat16", padding=4, **sizes)
    table, count = layout.page_table, shared // page_size
    layout = layout._replace(page_table=table.at[1:4, :count].set(table[0, :count][None]))

    def attend(cores):
        """With few cores, joining tiles saves time. With many, it would leave them idle."""
        monkeypatch.setattr(mosaic_short_spans, "count_cores", lambda: cores)
        run = jax.jit(lambda *case: mosaic_short_spans.attend.__wrapped__(*case, None, 1))
        turns = join_tiles(layout, group, page_size, 2 * cores).turns
        return run(queries, pages, layout), turns.members.max(), turns.shared_steps.max()

    (joined, members, steps), (apart, one, _) = attend(cores=0.01), attend(cores=1000)
    assert (members > 1, steps * KEYS_PER_STEP, one) == (True, shared, 1)
    assert_same_bits(joined, apart, "joined")
