"""On a GPU's kernels, a seeded request gives the same bits however it is scheduled."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import jetjax
from jetjax import Engine, EngineConfig, GenerationConfig
from jetjax.bench.workloads import GEMMA_26B
from jetjax.cli import main
from jetjax.speculation import Drafter
from tests.helpers import GPU_EXPERTS, GPU_FAMILIES, GPU_MODEL, GPU_NEMOTRON, require_backend

pytestmark = pytest.mark.gpu

GEMMA_SIZES = {"vocab_size": 10_240, "hidden_size": 512, "sliding_window": 128}
FAMILIES = GPU_FAMILIES | {
    # As in SmolLM2, Mosaic's kernels for the norm and for RoPE do not fit these sizes.
    "causal": GPU_MODEL
    | {"model_type": "qwen3", "hidden_size": 576, "head_dim": 64}
    | {"num_attention_heads": 9, "num_key_value_heads": 3},
    "gemma": GEMMA_26B
    | GPU_EXPERTS
    | GEMMA_SIZES
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "nemotron": GPU_NEMOTRON,
}
REQUESTS = 16


def make_params(family, quantize=None):
    model = FAMILIES[family] | {"num_hidden_layers": 2, "max_position_embeddings": 2048}
    params = jetjax.init(model, dtype="bfloat16", quantize=quantize)

    def adjust(path, weight):
        if path[-1].key == "qkv_bias":  # It starts as zeros.
            return jax.random.normal(jax.random.key(0), weight.shape, weight.dtype) / 2
        # Gemma's scores have no scale but this one.
        return weight / 16 if family == "gemma" and path[-1].key == "query_norm" else weight

    return dataclasses.replace(params, weights=jax.tree.map_with_path(adjust, params.weights))


def bits(completions):
    """Everything that must repeat. Python's floats hold a float32 exactly."""
    return [(c.token_ids, c.steps, c.logprobs, c.entropies, c.top_logprobs) for c in completions]


def assert_same(completions, expected, label):
    pairs = zip(bits(completions), bits(expected), strict=True)
    differing = [index for index, (got, want) in enumerate(pairs) if got != want]
    assert not differing, f"{label}: requests {differing} differ"


def check_schedules(params, backend, settings, cache_dtype=None, speculation=None):
    """Compares one batch with the same requests cached, alone, speculated and preempted."""
    require_backend(backend)
    rng = np.random.default_rng(0)
    # These end shortly before a page does, so that a tight cache has to preempt some.
    lengths = 64 * rng.integers(1, 10, REQUESTS) - rng.integers(1, 30, REQUESTS)
    prompts = [rng.integers(0, 9_000, length).tolist() for length in lengths]
    base = GenerationConfig(max_tokens=112, ignore_eos=True)
    configs = [
        dataclasses.replace(base, seed=index, **settings[index % len(settings)])
        for index in range(REQUESTS)
    ]
    limits = EngineConfig(
        backend=backend,
        cache_dtype=cache_dtype,
        max_sequences=REQUESTS,
        max_length=768,
        max_step_tokens=1536,
        num_pages=512,
    )
    with Engine(params, limits) as engine:
        expected = engine.generate(prompts, configs)
        assert_same(engine.generate(prompts, configs), expected, "a second call")
        pairs = list(zip(prompts, configs, strict=True))[:6]
        assert_same([engine.generate([p], [c])[0] for p, c in pairs], expected[:6], "alone")
        if speculation:
            method = speculation(expected)
            guessing = [dataclasses.replace(each, speculation=method) for each in configs[:3]]
            assert_same(engine.generate(prompts[:3], guessing), expected[:3], "speculated")
            [acceptance] = engine.stats.acceptance.values()
            assert acceptance.accepted > 0
        caches = {each.config.cache for each in expected}
        assert engine.stats.prefix_hit_tokens > 0 or caches != {"block"}

    # Under full attention, a pass must hold a whole sequence.
    whole = bool(caches & {"none", "prefix", "dual", "var"})
    tight = dataclasses.replace(
        limits,
        max_step_tokens=768 if whole else 128,
        num_pages=32 if params.config.gemma else 24,
        prefix_cache=False,
    )
    with Engine(params, tight) as engine:
        assert_same(engine.generate(prompts, configs), expected, "chunked and preempted")
        assert engine.stats.preemptions > 0 or whole


def drafts_from(expected):
    """A drafter that knows the answers, and is wrong at every fifth position."""
    answers = [each.prompt_token_ids + each.token_ids for each in expected]

    def draft(token_ids, count):
        answer = next(each for each in answers if each[:30] == list(token_ids[:30]))
        places = range(len(token_ids), min(len(token_ids) + count, len(answer)))
        return [answer[place] if place % 5 else 0 for place in places]

    return Drafter(draft)


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, backend):
    params = make_params(family)
    blocks = {"block_length": 16, "denoising_steps": 4}
    settings = [blocks | {"cache": cache} for cache in params.config.family.caches]
    speculation = None
    if family == "causal":
        settings, speculation = [{}], drafts_from
    elif family in ("sdar", "sdar_moe", "llada2"):
        settings, speculation = [blocks | {"sampler": "random"}], lambda _: "lookahead"
    check_schedules(params, backend, settings, speculation=speculation)


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize("family", ["sdar", "sdar_moe", "fast_dllm", "gemma"])
def test_float8_weights_and_cache(family, backend):
    settings = [{"block_length": 16, "denoising_steps": 4, "sampler": "random"}]
    speculation = (lambda _: "lookahead") if family == "sdar" else None
    check_schedules(make_params(family, "fp8"), backend, settings, "fp8", speculation)


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize("family", ["sdar", "sdar_moe"])
def test_4_bit_weights(family, backend):
    require_backend(backend)
    check_schedules(make_params(family, "int4"), backend, [{"sampler": "random"}])


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_a_batch_that_mixes_filters_and_penalties(backend):
    settings = [
        {"top_k": 20, "top_p": 0.9, "temperature": 0.7},
        {"top_p": 0.9, "min_p": 0.01},
        {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "logit_bias": {7: 2}},
        {"top_logprobs": 3, "temperature": 0},
        {},
    ]
    check_schedules(make_params("sdar"), backend, settings)


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_samplers_that_sum_over_the_vocabulary(backend):
    check_schedules(make_params("sdar"), backend, [{"sampler": "klass"}, {"sampler": "credit"}])


def test_the_shards_of_a_job_are_the_whole_job(tmp_path):
    jetjax.save(make_params("sdar"), tmp_path / "model")
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, 9_000, length).tolist() for length in rng.integers(1, 300, 40)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts))
    flags = [f"--model={tmp_path}/model", f"--input={tmp_path}/in.jsonl", "--dtype=bfloat16"]
    flags += ["--seed=1", "--max-tokens=64", "--ignore-eos", "--for-replay"]

    def run(name, *more):
        assert main(["generate", *flags, f"--output={tmp_path / name}", *more]) == 0
        rows = map(json.loads, (tmp_path / name).read_text().splitlines())
        return [(row["prompt_token_ids"], row["token_ids"], row["logprobs"]) for row in rows]

    joined = [row for part in range(3) for row in run(f"{part}.jsonl", f"--shard={part}/3")]
    assert len(joined) == len(prompts)
    assert sorted(joined) == sorted(run("whole.jsonl"))
