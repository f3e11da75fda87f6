"""The GPU kernels are lowered and compiled for their cards, on any machine."""

import functools
import os

import jax
import jax.numpy as jnp
import pytest

from jetjax import ModelConfig
from jetjax.bench.workloads import SDAR_4B
from jetjax.model.attention import PagedAttention, Selection
from jetjax.model.float8 import float8_shapes
from jetjax.model.transformer import Transformer
from jetjax.model.weights import weight_shapes
from pallas_kernels import rejection, triton_launch
from pallas_kernels.attention import Layout, mosaic, paged_attention
from pallas_kernels.remask import draw, find_cut
from tests.helpers import output_of_python
from tests.pallas_kernels import cases
from tests.pallas_kernels.cases import MIXED, block_causal, make_case, make_settings


def attention_call(backend, **shape):
    return functools.partial(paged_attention, backend=backend), make_case(MIXED, **shape)


def remask_call(backend, dtype, vocab):
    def run(*arguments):
        return draw(*arguments, find_cut(*arguments, backend=backend), backend=backend)

    return run, (jnp.zeros((8, vocab), dtype), jnp.ones((2, vocab), jnp.int8), make_settings(8))


def rejection_call(backend, dtype, vocab):
    *arguments, allowed = cases.mixed_batch([3, 0, 4], vocab, dtype)
    return functools.partial(rejection.sample, backend=backend), (*arguments, allowed.astype("i1"))


def experts_call(backend, tokens, shape, dtype):
    shapes = [((tokens, shape[-1]), dtype), (shape, dtype), ((tokens, 8), "int32")]
    products = functools.partial(cases.products, backend)
    return products, [jax.ShapeDtypeStruct(*each) for each in shapes]


def lower_for_cuda(function, arguments):
    checks = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)
    return export(*arguments).mlir_module()


@pytest.mark.parametrize(
    ("dtype", "head_dim", "group", "page_size"),
    [("bfloat16", 128, 4, 64), ("float16", 64, 3, 16), ("bfloat16", 128, 1, 256)],
)
@pytest.mark.parametrize(("long", "splits"), [(False, 8), (False, 1), (True, 1)])
def test_mosaic_attention_lowers_for_cuda(
    monkeypatch, long, splits, dtype, head_dim, group, page_size
):
    monkeypatch.setattr(mosaic, "count_splits", lambda *_: splits)
    monkeypatch.setattr(mosaic, "has_long_spans", lambda *_: long)
    shape = {"dtype": dtype, "head_dim": head_dim, "group": group, "page_size": page_size}
    text = lower_for_cuda(*attention_call("mosaic", kv_heads=2, **shape))
    assert ("attend_long_spans" if long else "attend_short_spans") in text


def test_mosaic_attention_takes_one_sequences_queries_without_padding_them():
    case = make_case([block_causal(0, 8, 4)], dtype="bfloat16", head_dim=128, padding=0)
    text = lower_for_cuda(functools.partial(paged_attention, backend="mosaic"), case)
    assert "tensor<1x32x128xbf16>" in text
    assert "tensor<1x64x128xbf16>" not in text


@pytest.mark.parametrize(("dtype", "vocab"), [("float32", 151_936), ("bfloat16", 521)])
@pytest.mark.parametrize("call", [remask_call, rejection_call])
def test_mosaic_sampling_lowers_for_cuda(call, dtype, vocab):
    assert "mosaic_gpu" in lower_for_cuda(*call("mosaic", dtype, vocab))


@pytest.mark.parametrize(
    ("tokens", "shape"), [(512, (128, 2, 768, 2048)), (8192, (128, 1, 2048, 96))]
)
def test_mosaic_grouped_matmul_lowers_for_cuda(tokens, shape):
    assert "mosaic_gpu" in lower_for_cuda(*experts_call("mosaic", tokens, shape, "bfloat16"))


@pytest.mark.parametrize(
    ("tokens", "last_rows", "quantize"), [(640, None, None), (16, None, "fp8"), (8192, 256, None)]
)
def test_a_layer_of_sdar_4b_lowers_to_mosaic_kernels_alone(tokens, last_rows, quantize):
    config = ModelConfig.from_dict(SDAR_4B | {"num_hidden_layers": 1})
    weights = jax.tree.map_with_path(
        lambda path, leaf: (
            leaf
            if leaf.dtype.itemsize == 1 or "scale" in path[-1].key
            else leaf.update(dtype="bfloat16")
        ),
        (float8_shapes if quantize else weight_shapes)(config),
    )

    def layout(ids):
        return Layout(ids[None], jnp.stack([ids] * 4, 1), *[ids] * 3)

    def run(weights, ids, pages):
        attention = PagedAttention(layout(ids), ids, "mosaic")
        wanted = last_rows and Selection(ids[:last_rows], layout(ids[:last_rows]))
        return Transformer(config).apply({"params": weights}, ids, ids, attention, [pages], wanted)

    arrays = [((tokens,), "int32"), ((4, 8, 2, 64, 128), "bfloat16")]
    text = lower_for_cuda(run, [weights, *(jax.ShapeDtypeStruct(*each) for each in arrays)])
    assert "mosaic_gpu" in text
    assert "dot_general" not in text
    assert "stablehlo.scatter" not in text


def compile_for_ampere(kernel, *arrays, out, grid, num_stages=1, **constants):
    import triton
    from triton.backends.compiler import GPUTarget

    names = {"bfloat16": "bf16", "float32": "fp32", "int32": "i32", "uint32": "u32", "int8": "i8"}
    pointers = [f"*{names[array.dtype.name]}" for array in (*arrays, out)]
    signature = dict(zip(kernel.arg_names, pointers + ["constexpr"] * len(constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", 80, 32),
        options={"num_stages": num_stages, **triton_launch.compiler_options(8)},
    )
    assert ".version 8.3" in compiled.asm["ptx"]  # CUDA 12's assembler must take it.
    print(kernel.__name__, compiled.metadata.shared)
    return jnp.zeros(out.shape, out.dtype)


@pytest.mark.slow
def test_triton_kernels_compile_for_ampere_within_a_small_cards_shared_memory():
    pytest.importorskip("triton")
    # In a process of its own, since this one may have loaded Triton as an interpreter.
    output = output_of_python("-m", __name__, JAX_PLATFORMS="cpu")
    kernels = [line.split() for line in output.splitlines()]
    names = {"_paged_attention", "_remask", "_remask_weigh", "_grouped_matmul"}
    names |= {"_rejection_normalise", "_rejection_race"}
    assert {name for name, _ in kernels} == names
    assert max(int(shared) for _, shared in kernels) <= 99 * 1024


if __name__ == "__main__":
    os.environ.pop("TRITON_INTERPRET", None)
    triton_launch.launch = compile_for_ampere
    for function, arguments in (
        attention_call("triton", dtype="bfloat16", head_dim=128),
        attention_call("triton", dtype="float32", head_dim=128, page_size=16),
        remask_call("triton", "float32", 151_936),
        rejection_call("triton", "float32", 151_936),
        experts_call("triton", 8192, (128, 2, 768, 2048), "bfloat16"),
        experts_call("triton", 8, (128, 1, 2048, 768), "float32"),
    ):
        jax.eval_shape(function, *arguments)
