"""Whole generations on the GPU kernels."""

import dataclasses
import json
import os
import re
import subprocess
from unittest import mock

import jax
import numpy as np
import pytest

import jetjax
from jetjax import Engine, EngineConfig, GenerationConfig
from jetjax.bench.workloads import GEMMA_26B
from jetjax.engine import sizing
from pallas_kernels.attention import mosaic_long_spans
from pallas_kernels.backends import Backends
from tests.engine.scenarios import oracle
from tests.helpers import (
    GPU_EXPERTS,
    GPU_FAMILIES,
    GPU_MODEL,
    GPU_NEMOTRON,
    output_of_python,
    require_backend,
)

pytestmark = pytest.mark.gpu

# In nats. Rounding to bfloat16 alone moves these by a few hundredths.
LOGPROB_TOLERANCE = 0.1


def run(params, backend, cache_dtype=None):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, 9_999, length) for length in rng.integers(1, 300, 24)]
    # The order of reveals is left to the seed, so only a near tie in a draw can part two runs.
    base = GenerationConfig(max_tokens=24, sampler="random", block_length=4)
    settings = [{}, {"block_length": 16, "denoising_steps": 4}, {"top_k": 2000, "top_p": 0.95}]
    caches = params.config.family.caches
    configs = [
        dataclasses.replace(base, seed=i, cache=caches[i // 3 % len(caches)], **settings[i % 3])
        for i in range(len(prompts))
    ]
    limits = EngineConfig(backend=backend, num_pages=160, max_step_tokens=256, max_sequences=8)
    with Engine(params, dataclasses.replace(limits, cache_dtype=cache_dtype)) as engine:
        assert backend in (engine.stats.backend, "auto")
        return engine.generate(prompts, configs)


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize("family", GPU_FAMILIES)
def test_a_generation_agrees_with_the_xla_backend(family, backend):
    require_backend(backend)
    # A mesh of one device still puts the kernels under shard_map.
    mesh = jetjax.make_mesh() if family == "sdar_moe" else None
    params = jetjax.init(GPU_FAMILIES[family], dtype="bfloat16", mesh=mesh)
    completions, expected = run(params, backend), run(params, "xla")
    assert [got.steps for got in completions] == [want.steps for want in expected]
    # A near tie in a router can send a token to another expert, which is more than rounding.
    assert_close(completions, expected, quantile=0.95 if params.config.experts else 1)


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize("family", ["sdar", "dream"])
def test_a_float8_cache_agrees_with_the_xla_backend(family, backend):
    require_backend(backend)
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    params = jetjax.init(GPU_FAMILIES[family] | heads, dtype="bfloat16")
    weights = jax.tree.map_with_path(
        lambda path, w: (
            jax.random.normal(jax.random.key(0), w.shape, w.dtype) / 2
            if path[-1].key == "qkv_bias"
            else w
        ),
        params.weights,
    )
    params = dataclasses.replace(params, weights=weights)
    assert_close(run(params, backend, "fp8"), run(params, "xla", "fp8"))


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize("cache_dtype", [None, "fp8"])
def test_diffusion_gemma_agrees_with_the_xla_backend_past_its_window(cache_dtype, backend):
    require_backend(backend)
    kinds = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    sizes = {"vocab_size": 10_240, "hidden_size": 512, "sliding_window": 128}
    params = jetjax.init(GEMMA_26B | GPU_EXPERTS | kinds | sizes, dtype="bfloat16")
    weights = jax.tree.map_with_path(  # Its scores have no scale but this.
        lambda path, w: w / 16 if path[-1].key == "query_norm" else w, params.weights
    )
    params = dataclasses.replace(params, weights=weights)
    prompts = [np.random.default_rng(n).integers(0, 9_999, 5 + 23 * n) for n in range(24)]
    cfg = GenerationConfig(max_tokens=32, block_length=16, denoising_steps=1, seed=0)

    def generate(backend):
        limits = EngineConfig(
            backend=backend, num_pages=160, max_step_tokens=256, cache_dtype=cache_dtype
        )
        with Engine(params, limits) as engine:
            return engine.generate(prompts, cfg)

    assert_close(generate(backend), generate("xla"), quantile=0.95)


@pytest.mark.parametrize(
    ("changes", "operation"),
    [({"moe_intermediate_size": 176}, "experts"), ({"head_dim": 32}, "attention")],
)
def test_one_pass_mixes_mosaic_with_triton(changes, operation):
    require_backend("mosaic")
    require_backend("triton")
    params = jetjax.init(GPU_FAMILIES["llada2"] | changes, dtype="bfloat16")
    with Engine(params, EngineConfig(num_pages=8)) as engine:
        assert engine.stats.backends == Backends.all("mosaic")._asdict() | {operation: "triton"}
    assert_close(run(params, "auto"), run(params, "xla"), quantile=0.95)


@pytest.fixture
def long_passes(monkeypatch):
    """Makes compiling count as free. Otherwise a new engine cuts prompts into short passes."""
    monkeypatch.setattr(sizing, "SLOW_TO_COMPILE", set())


@pytest.mark.usefixtures("long_passes")
@pytest.mark.parametrize("family", ["sdar", "dream"])
def test_long_prompts_agree_with_the_xla_backend(family):
    require_backend("mosaic")
    mesh = jetjax.make_mesh() if family == "sdar" else None
    model = GPU_FAMILIES[family] | {"max_position_embeddings": 2048}
    params = jetjax.init(model, dtype="bfloat16", mesh=mesh)
    prompts = [np.random.default_rng(n).integers(0, 9_999, 850 + 37 * n) for n in range(4)]
    cfg = GenerationConfig(max_tokens=24, sampler="random", block_length=4, seed=0)

    def generate(backend):
        limits = EngineConfig(backend=backend, num_pages=80, max_step_tokens=4096, max_sequences=4)
        with Engine(params, limits) as engine:
            return engine.generate(prompts, cfg)

    with mock.patch.object(mosaic_long_spans, "attend", wraps=mosaic_long_spans.attend) as kernel:
        assert_close(generate("mosaic"), generate("xla"))
    assert kernel.called


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize("method", ["lookahead", "self_verify", "drafter"])
def test_speculation_agrees_with_its_reference(method, backend):
    require_backend(backend)
    family = {"model_type": "qwen3"} if method == "drafter" else {}
    params = jetjax.init(GPU_MODEL | family, dtype="bfloat16")
    prompts = [np.random.default_rng(n).integers(0, 9_999, 5 + 9 * n).tolist() for n in range(8)]

    def generate(backend, speculation):
        cfg = GenerationConfig(max_tokens=40, sampler="random", seed=0, speculation=speculation)
        limits = EngineConfig(backend=backend, num_pages=16, max_step_tokens=32, max_sequences=1)
        with Engine(params, limits) as engine:
            return engine.generate(prompts, cfg), engine.stats.acceptance

    inexact = method == "self_verify"
    expected, _ = generate(*(("xla", method) if inexact else (backend, None)))
    completions, stats = generate(backend, oracle(expected) if method == "drafter" else method)
    [acceptance] = stats.values()
    assert acceptance.accepted > 20
    # A verdict compares probabilities, so rounding can tip it without a near tie in any draw.
    assert_close(completions, expected, most_flips=0.15 if inexact else 0.05)


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_nemotrons_modes_agree_with_replay(backend):
    require_backend(backend)
    params = jetjax.init(GPU_NEMOTRON, dtype="bfloat16")
    modes = ({"block_length": 8}, {"block_length": 1}, {"speculation": "self_draft"})
    configs = [GenerationConfig(max_tokens=48, seed=0, **mode) for mode in modes]
    with Engine(params, EngineConfig(backend=backend, num_pages=16, max_sequences=4)) as engine:
        completions = engine.generate([list(range(200, 270))] * 3, configs)
    assert completions[2].token_ids == completions[1].token_ids
    batch = jetjax.ReplayBatch.from_completions(completions)
    np.testing.assert_allclose(jetjax.replay(params, batch), batch.logprobs, atol=LOGPROB_TOLERANCE)


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_a_grammar_holds_and_replay_agrees(sdar, backend):
    require_backend(backend)
    params = jetjax.init(GPU_MODEL, dtype="bfloat16")
    params = dataclasses.replace(params, tokenizer=sdar.tokenizer)
    pattern = "([a-z ]{3,12}: [0-9]{2}0123456789, ){3}"
    filters = [{}, {"top_k": 5, "top_p": 0.9}, {"jump_forward": False}, {"grammar": None}]
    base = GenerationConfig(max_tokens=96, grammar=jetjax.Grammar.regex(pattern))
    configs = [dataclasses.replace(base, seed=i, **filters[i % 4]) for i in range(16)]
    limits = EngineConfig(backend=backend, num_pages=32, max_step_tokens=128, max_sequences=8)
    with Engine(params, limits) as engine:
        completions = engine.generate([[1] * (3 + i) for i in range(16)], configs)
    assert [bool(re.fullmatch(pattern, c.text)) for c in completions] == [1, 1, 1, 0] * 4
    batch = jetjax.ReplayBatch.from_completions(completions)
    np.testing.assert_allclose(jetjax.replay(params, batch), batch.logprobs, atol=LOGPROB_TOLERANCE)


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_revisions_guidance_holes_and_options_agree_with_replay(backend):
    require_backend(backend)
    params = jetjax.init(GPU_MODEL, dtype="bfloat16")
    settings = [
        {"sampler": jetjax.samplers.TokenEditing(editing_threshold=1e-3, max_post_steps=2)},
        {"cfg_scale": 0.5},
        {"min_p": 0.2, "top_logprobs": 3},
        {"logit_bias": {7: 8}, "frequency_penalty": 1},
        {},
    ]
    prompts = [*([1] * (3 + i) for i in range(4)), jetjax.Template([1, 2], jetjax.Hole(9), [3])]
    configs = [GenerationConfig(max_tokens=16, seed=0, **each) for each in settings]
    limits = EngineConfig(backend=backend, num_pages=32, max_step_tokens=128, max_sequences=8)
    with Engine(params, limits) as engine:
        edited, _, filtered, biased, filled = completions = engine.generate(prompts, configs)
    assert edited.edits
    assert (7 in biased.token_ids, filled.token_ids[-1]) == (True, 3)
    for logprob, [(_, best), *_] in zip(filtered.logprobs, filtered.top_logprobs, strict=True):
        assert np.log(0.2) - 1e-3 <= logprob - best <= 1e-3
    batch = jetjax.ReplayBatch.from_completions(completions)
    np.testing.assert_allclose(jetjax.replay(params, batch), batch.logprobs, atol=LOGPROB_TOLERANCE)


@pytest.mark.parametrize(
    ("family", "backend"),
    [("sdar", "mosaic"), ("sdar", "triton"), ("sdar_moe", "mosaic"), ("sdar_moe", "triton")],
)
def test_float8_stays_near_its_own_reference(family, backend):
    require_backend(backend)
    params = jetjax.init(GPU_FAMILIES[family], dtype="bfloat16", quantize="fp8")
    batch = jetjax.ReplayBatch.from_completions(run(params, backend))
    errors = np.abs(jetjax.replay(params, batch) - batch.logprobs)[np.asarray(batch.mask)]
    # A difference in the last bit of bfloat16 can round to another float8.
    print(f"errors of {errors.mean():.3f} on average, and up to {errors.max():.3f}")
    assert errors.mean() < 2 * LOGPROB_TOLERANCE


def assert_close(completions, expected, quantile=1, most_flips=0.05):
    errors, flips = [], 0
    for got, want in zip(completions, expected, strict=True):
        steps = np.array(want.steps + want.cut_steps)
        differs = np.not_equal(
            got.token_ids + got.cut_token_ids, want.token_ids + want.cut_token_ids
        )
        differs |= steps != got.steps + got.cut_steps
        steps = np.minimum(steps, got.steps + got.cut_steps)
        # After a different token, the two runs no longer see the same input.
        comparable = (~differs & (steps <= steps[differs].min(initial=10**6)))[: len(want.steps)]
        errors += np.abs(np.subtract(got.logprobs, want.logprobs))[comparable].tolist()
        flips += differs.any()
    print(f"{len(errors)} tokens, {flips} flips, errors up to {max(errors):.3f}")
    assert flips <= most_flips * len(errors)
    assert np.quantile(errors, quantile) < LOGPROB_TOLERANCE


def test_weights_on_the_cpu_run_there_beside_a_gpu(sdar):
    on_cpu = jax.device_put(sdar, jax.devices("cpu")[0])
    config = GenerationConfig(max_tokens=8, seed=0)
    [want] = jetjax.generate(sdar, "hello", config)
    with Engine(on_cpu) as engine:
        assert engine.stats.backend == "xla"
        assert engine.generate("hello", config)[0].token_ids == want.token_ids


def test_sleep_returns_memory_to_the_driver_under_cuda_async():
    # In a process of its own, since JAX chooses its allocator once.
    output = output_of_python("-m", __name__, XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async")
    awake, asleep = json.loads(output)
    if awake is None:
        pytest.skip("nvidia-smi does not list this process, as in many containers")
    assert awake - asleep >= 2000  # The cache takes 2,048 MiB.


def mebibytes_held():
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    found = re.search(rf"(?m)^{os.getpid()}, (\d+)", subprocess.check_output(query, text=True))
    return found and int(found[1])


if __name__ == "__main__":
    engine = Engine(jetjax.init(GPU_MODEL, dtype="bfloat16"), EngineConfig(num_pages=8192))
    engine.generate([[1, 2, 3]], GenerationConfig(max_tokens=8), progress=False)
    awake = mebibytes_held()
    engine.sleep(keep_weights=False)
    print(json.dumps([awake, mebibytes_held()]))
