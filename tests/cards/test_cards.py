"""Whole passes of every family, at its real widths, compile for cards that the project lacks.

Each kind of layer appears once or twice. More layers would add no kernel and no scratch memory.
"""

import functools
import itertools
import re
from pathlib import Path

import jax
import pytest

import pallas_kernels.matmul
from jetjax.bench import workloads
from jetjax.engine.sizing import pass_bytes
from jetjax.engine.step import canvas
from pallas_kernels import triton_launch
from pallas_kernels.attention.mosaic_short_spans import attend
from pallas_kernels.matmul.activation import SILU, Activation
from pallas_kernels.matmul.mosaic import matmul
from pallas_kernels.matmul.tiling import Tiling
from tests.cards.cards import (
    CARDS,
    absent_devices,
    compile_call,
    record_triton_kernels,
    runner_on,
    sampling_calls,
    shape_on,
)
from tests.pallas_kernels.cases import (
    attention_call,
    block_causal,
    experts_call,
    make_case,
    normal,
    packed_weights,
    rejection_call,
    remask_call,
)

LLADA_MOE = {
    "model_type": "llada_moe",
    "vocab_size": 157_184,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 8192,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1024,
}
MODELS = {
    "sdar": workloads.SDAR_4B,
    "sdar_moe": workloads.SDAR_30B,
    "llada": workloads.LLADA_8B,
    "dream": workloads.FAST_DLLM_7B | {"model_type": "Dream"},
    "llada2": workloads.LLADA2_MINI,
    "llada_moe": LLADA_MOE,
    "fast_dllm": workloads.FAST_DLLM_7B,
    "gemma": workloads.GEMMA_26B | {"layer_types": ["sliding_attention", "full_attention"]},
}
FLOAT8 = {"quantize": "fp8", "cache_dtype": "fp8"}
MOST_SPILLED_BYTES = 128  # A few registers.


def on_each_card(families, quick):
    """Every pair of a card and a family. All but the `quick` ones are slow."""
    pairs = itertools.product(CARDS, families)
    cases = [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in pairs]
    return pytest.mark.parametrize(("card", "family"), cases)


def assert_weights_are_stored(program, arrays):
    """A matmul reads its weights before earlier kernels end, so none of those may write them.

    A 4-bit weight has three `arrays`, and a layer's matmul then has four operands.
    """
    sources = dict(re.findall(r"(%\S+) = \S+ bitcast\((%[^)]+)\)", program))

    def origin(name):
        return origin(sources[name]) if name in sources else name

    inputs = set(re.findall(r"(%\S+) = \S+ parameter\(", program.partition("\nENTRY")[2]))
    calls = re.findall(r"custom-call\(%\S+, ([^)]+)\).*jit\(matmul\)", program)
    weights = [re.findall(r"%[^,]+", operands)[:arrays] for operands in calls]
    assert max(map(len, weights)) == arrays
    assert set(map(origin, itertools.chain(*weights))) <= inputs
    # The start of a `Slice` follows its array, and is read early too.
    [vectors] = re.findall(r"(%\S+) = \S+ parameter\(.*'vectors", program.partition("\nENTRY")[2])
    operands = [
        re.findall(r"%[^,]+", each) for each in re.findall(r"custom-call\((.*?)\)", program)
    ]
    pairs = itertools.chain(*map(itertools.pairwise, operands))
    starts = [start for array, start in pairs if array == vectors]
    assert starts
    assert all(origin(start).startswith("%constant") for start in starts)


@pytest.fixture
def check_kernels(monkeypatch, tmp_path):
    """A function that checks, against a card's limits, the Triton kernels compiled so far."""
    kernels = record_triton_kernels(monkeypatch, tmp_path)

    def check_kernels(card):
        assert not [each for each in kernels if each.shared_bytes > CARDS[card].shared_kib << 10]
        assert not [each for each in kernels if each.spilled_bytes > MOST_SPILLED_BYTES]
        return kernels

    enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)  # Or nothing would be compiled.
    jax.clear_caches()  # A traced layer holds the kernels of the card that it was traced for.
    yield check_kernels
    jax.config.update("jax_enable_compilation_cache", enabled)


@pytest.fixture
def check(monkeypatch, check_kernels):
    """Compiles a draw and some passes. Returns the backends, and the largest as text."""

    def check(card, family, layers=2, **options):
        model = MODELS[family] | {"num_hidden_layers": layers}
        runner, params = runner_on(monkeypatch, card, model, **options)
        config = runner.config
        # Mosaic has another attention kernel for a batch that decodes.
        sizes = (32, 768) if card == "H100" else (32,)
        for call in (*(runner._forward_call(n) for n in sizes), *sampling_calls(runner, 128)):
            compile_call(runner, call)
        largest = compile_call(runner, runner._forward_call(config.step_capacity))
        assert largest.memory_analysis().temp_size_in_bytes <= pass_bytes(params, config)
        kernels = check_kernels(card)
        assert bool(kernels) == ("triton" in config.backends)
        if config.backends.matmul == "mosaic":
            assert_weights_are_stored(largest.as_text(), 3 if params.quantize == "int4" else 1)
            # Such a fusion would keep a kernel's launch from overlapping with its neighbours'.
            assert "calls=%dynamic-slice" not in largest.as_text()
        return config.backends, largest.as_text()

    return check


@on_each_card(MODELS, quick=[("RTX 4090", "gemma"), ("B200", "sdar")])
def test_every_family_gets_kernels(check, card, family):
    backends, program = check(card, family)
    assert backends.attention == backends.experts == ("mosaic" if card == "H100" else "triton")
    assert " while(" not in program


@on_each_card(
    ["dream", "llada2", "gemma"], quick=[("A100", "dream"), ("H100", "llada2"), ("H100", "dream")]
)
def test_float8_weights_are_never_converted_whole(check, card, family):
    backends, program = check(card, family, **FLOAT8)
    assert backends.matmul == ("mosaic" if card == "H100" else "triton")
    assert "__cublas" not in program


@on_each_card(["sdar_moe", "gemma"], quick=[("RTX 4090", "sdar_moe"), ("H100", "sdar_moe")])
def test_4_bit_weights_are_never_unpacked_whole(check, card, family):
    backends, program = check(card, family, quantize="int4")
    assert backends.matmul == backends.experts == ("mosaic" if card == "H100" else "triton")
    assert "__cublas" not in program


@pytest.mark.parametrize(
    ("card", "family", "mesh", "experts"),
    [
        ("H100", "gemma", {"tensor": 4}, "triton"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("H100", "sdar_moe", {"tensor": 2, "expert": 2}, "mosaic"),
                ("A100", "sdar_moe", {"tensor": 8}, "triton"),
                ("RTX 4090", "sdar", {"tensor": 2, "data": 2}, "triton"),
                ("B200", "llada2", {"expert": 4}, "triton"),
            ]
        ),
    ],
)
def test_a_mesh(check, card, family, mesh, experts):
    backends, program = check(card, family, mesh=mesh)
    assert backends.attention == ("mosaic" if card == "H100" else "triton")
    assert backends.experts == experts
    # A sum of more than two terms needs a fixed order, which an all-reduce does not give.
    assert ("all-to-all" in program) == (mesh.get("tensor", 1) * mesh.get("expert", 1) > 2)
    assert "all-reduce" in program or "all-gather" in program


@pytest.mark.usefixtures("check_kernels")
def test_cublas_gets_the_same_call_for_any_number_of_rows(monkeypatch):
    model = MODELS["gemma"] | {"num_hidden_layers": 2, "vocab_size": 8192, "hidden_size": 512}
    runner, _ = runner_on(monkeypatch, "H100", model)
    state, embedding, calls = runner.state, runner.weights.on_device()["embedding"], []
    for rows in (128, 256, 512):
        scored = sampling_calls(runner, rows)[1][2]
        call = (canvas.condition, state.slots, state.samples, scored, embedding)
        pattern = r'= (\(.*\)) custom-call.*("gemm_backend_config".*)'
        calls += re.findall(pattern, compile_call(runner, call).as_text())
    assert calls == calls[:1] * 4


@pytest.fixture
def mosaic_ptx(monkeypatch, tmp_path, check_kernels):
    """A function that compiles a call for an H100, and returns the PTX of its new kernels."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    on_card = jax.NamedSharding(jax.sharding.Mesh(absent_devices("H100", 1), ("cards",)), jax.P())

    def mosaic_ptx(function, *arguments):
        jax.jit(function).lower(*jax.tree.map(lambda a: shape_on(a, on_card), arguments)).compile()
        return [*map(Path.read_text, tmp_path.glob("*.ptx"))]

    return mosaic_ptx


def assert_every_added_product_is_fused(code):
    """A sum that is fused in one kernel and not in another would break batch invariance.

    The assembler fuses a product into a sum, unless either has `.rn`. A quotient ends in a product.
    """
    products = re.findall(r"\b(?:mul|div\.full)(\.rn)?\.f32\s+(%\w+)", code)
    products = {result: rounds for rounds, result in products}
    sums = re.findall(r"\b(?:add|sub)(\.rn)?\.f32\s+%\w+, (\S+), (\S+);", code)
    assert sums
    for rounds, *terms in sums:
        assert not [each for each in terms if each in products and (rounds or products[each])]


# No other test has the shapes of the next three, since a process compiles each kernel only once.


@pytest.mark.parametrize("splits", [1, 2])
def test_mosaics_attention_fuses_every_product_that_it_adds(mosaic_ptx, splits):
    case = make_case([block_causal(1996, 2000, 4)], dtype="bfloat16", head_dim=128, padding=60)
    kernels = mosaic_ptx(lambda *case: attend(*case, None, splits), *case)
    assert len(kernels) == splits  # The second one merges.
    for code in kernels:
        assert_every_added_product_is_fused(code)


@pytest.mark.parametrize(
    ("parts", "activation"), [(1, Activation(cap=30.0)), (2, Activation(gelu=True)), (2, SILU)]
)
def test_mosaics_matmul_fuses_every_product_that_it_adds(mosaic_ptx, parts, activation):
    """The two stores of this tiling overlap, which is where the compiler's choices have varied."""
    tiling = Tiling(rows=128, columns=72, splits=1, depth=64, stages=2, piece=40)
    shapes = [jax.ShapeDtypeStruct(each, "bfloat16") for each in [(128, 448), (parts, 720, 448)]]
    [code] = mosaic_ptx(lambda *both: matmul(*both, (), "float32", tiling, activation), *shapes)
    assert_every_added_product_is_fused(code)


@pytest.mark.parametrize(("dtype", "e2m1"), [("float16", False), ("bfloat16", True)])
def test_mosaics_matmul_unpacks_the_other_4_bit_formats_in_registers(mosaic_ptx, dtype, e2m1):
    rows, weights = normal((24, 160), dtype), packed_weights((2, 112, 160), dtype, 16, e2m1=e2m1)
    run = functools.partial(pallas_kernels.matmul.matmul, dtype=dtype, backend="mosaic")
    [code] = mosaic_ptx(run, rows, weights)
    assert re.search(r"wgmma\.mma_async\S* \{[^}]*\},\s*\{", code)  # Its left operand is registers.


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layers"), [("sdar", 12), ("llada2", 6), ("gemma", 2)])
@pytest.mark.parametrize("backend", ["xla", "triton"])
def test_scratch_memory_does_not_grow_with_depth(check, backend, family, layers):
    assert check("RTX 4090", family, layers, backend=backend)[0].attention == backend


@pytest.mark.parametrize("card", ["RTX 4090", pytest.param("A100", marks=pytest.mark.slow)])
def test_the_kernels_for_float32_small_pages_top_p_and_speculation(
    monkeypatch, check_kernels, card
):
    monkeypatch.setattr(triton_launch, "compute_capability", lambda _: CARDS[card].capability)
    for function, arguments in (
        attention_call("triton", dtype="float32", head_dim=128, page_size=16),
        attention_call("triton", "biased", dtype="bfloat16", head_dim=128, page_size=16),
        experts_call("triton", 8, (128, 1, 2048, 768), "float32"),
        experts_call("triton", 8192, (128, 2, 768, 2048), "float32"),
        remask_call("triton", "float32", 151_936),
        rejection_call("triton", "float32", 151_936),
    ):
        jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    names = {kernel.name for kernel in check_kernels(card)}
    assert names >= {"_remask_weigh", "_rejection_normalise", "_rejection_race", "_multiply_tiles"}
