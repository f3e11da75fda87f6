import dataclasses
import functools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jetjax
from jetjax import Engine, EngineConfig, GenerationConfig
from jetjax.bench.workloads import NEMOTRON_8B
from jetjax.engine.core import EngineCore
from jetjax.engine.loop import Loop
from jetjax.engine.model_runner import ModelRunner
from jetjax.engine.sampling_runner import SamplingRunner
from jetjax.model.placed import PlacedWeights
from pallas_kernels.backends import Problem, choose_backend

GOLDEN = Path(__file__).parent / "golden"
EOS, END_OF_TURN, MASK, VOCAB = 496, 498, 499, 520  # Of the golden SDAR model.


def require_backend(name):
    try:
        choose_backend(name, jax.devices()[0], Problem("bfloat16", (128,), 4, 64))
    except ValueError as error:
        pytest.skip(str(error))


def output_of_python(*arguments, **environment):
    """Runs a new interpreter, which must succeed."""
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@functools.cache
def golden_model(family):
    return jetjax.load(GOLDEN / family, dtype="float32")


@functools.cache
def smollm2():
    try:
        return jetjax.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    except FileNotFoundError as error:
        if error.__cause__ is None:
            raise
        pytest.skip(f"the hub is out of reach: {error}")


def cpu_mesh(data=1, tensor=1, expert=1):
    """As `make_mesh`, but on the simulated devices even beside a GPU."""
    devices = np.reshape(jax.devices("cpu")[: data * tensor * expert], (data, expert, tensor))
    return Mesh(devices, ("data", "expert", "tensor"))


def assert_same_model(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(one), np.asarray(other), strict=True)


def ids(length, seed=0):
    """A prompt for the golden SDAR model, free of special tokens."""
    return np.random.default_rng([seed, length]).integers(0, EOS, length).tolist()


def config(**settings):
    return GenerationConfig(**{"max_tokens": 12, "seed": 0, "ignore_eos": True, **settings})


def xml_call(name="f", **values):
    inside = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def assert_same(got, expected):
    """Two lists of completions agree, up to float32 rounding."""
    assert [(c.token_ids, c.steps, c.text, c.finish_reason) for c in got] == [
        (c.token_ids, c.steps, c.text, c.finish_reason) for c in expected
    ]
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-3)


def assert_idle(engine):
    stats = engine.stats
    assert (stats.running, stats.waiting, stats.free_pages) == (0, 0, stats.total_pages)


def small_engine(params, **limits):
    """Most tests share these shapes, and so the compiled programs."""
    defaults = {"page_size": 16, "num_pages": 32, "max_sequences": 8, "max_step_tokens": 128}
    return Engine(params, EngineConfig(**{**defaults, **limits}))


def internals(engine):
    """The only way from a test to an engine's private state."""
    engine = getattr(engine, "_engine", engine)  # An `AsyncEngine` wraps one.
    loop = engine._core._loop
    replicas = loop.scheduler.replicas
    return SimpleNamespace(**vars(loop), loop=loop, cache=loop.runner.cache, replicas=replicas)


def running_sequences(engine):
    """The sequences that have a slot, youngest first, each with its progress."""
    inside = internals(engine)
    sequences = [each for replica in inside.replicas for each in reversed(replica.running)]
    return [(each, inside.table.progress(each)) for each in sequences]


def preempt(engine, sequence):
    """Does what the engine does when the cache runs out."""
    inside = internals(engine)
    inside.scheduler.preempt(sequence)
    inside.loop._handle_preemption(sequence)


def pages_of(engine, sequence):
    return internals(engine).replicas[sequence.replica].allocator.allocations[sequence].pages


_EVENTS = {
    "add": (EngineCore, "add"),  # A call's prompts enter the engine.
    "step": (Loop, "step"),
    "forward": (ModelRunner, "forward"),  # A pass is launched.
    "report": (SamplingRunner, "read"),  # The host waits for the result of a step.
}


def intercept(monkeypatch, event, *, before=None, after=None):
    """Has every engine call `before()` and `after()` around one of the `_EVENTS`."""
    owner, name = _EVENTS[event]
    original = getattr(owner, name)

    def wrapper(*arguments):
        if before:
            before()
        result = original(*arguments)
        if after:
            after()
        return result

    monkeypatch.setattr(owner, name, wrapper)


def record_programs(monkeypatch):
    """A list that gets each program that an engine runs, with the shapes of its arguments."""
    calls, run = [], ModelRunner.run

    def shape_of(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)

    def spy(runner, program, *arguments):
        count, jitted = len(program.takes), program.jitted(runner.config.placement, arguments)
        shapes = (*jax.tree.map(shape_of, arguments[:count]), *arguments[count:])
        name, runs_sampler = program.function.__name__, program.runs_sampler
        calls.append(
            SimpleNamespace(name=name, jitted=jitted, args=shapes, runs_sampler=runs_sampler)
        )
        return run(runner, program, *arguments)

    monkeypatch.setattr(ModelRunner, "run", spy)
    return calls


def join_vectors_as_for_mosaic(monkeypatch):
    monkeypatch.setattr(
        "jetjax.engine.model_runner.PlacedWeights",
        lambda params, placement, _: PlacedWeights(params, placement, "mosaic"),
    )


def with_fixed_logits(params, logits):
    """A model that gives `logits` at every position, whatever its input."""
    weights = jax.tree.map(jnp.zeros_like, params.weights)
    weights["embedding"] += 1
    weights["final_norm"] = weights["final_norm"].at[0].set(1)
    weights["head"] = weights["head"].at[:, 0].set(jnp.asarray(logits, jnp.float32))
    return dataclasses.replace(params, weights=weights)


def logits_with(values, rest=-100.0):
    logits = np.full(VOCAB, rest, np.float32)
    logits[list(values)] = list(values.values())
    return logits


def assert_follows(tokens, expected):
    from scipy import stats  # It takes a second to import.

    counts, expected = np.bincount(tokens, minlength=len(expected)), np.float64(expected)
    assert not counts[expected == 0].any()
    wanted = expected[expected > 0] / expected.sum() * len(tokens)
    assert stats.chisquare(counts[expected > 0], wanted).pvalue > 1e-3


GPU_MODEL = {
    "model_type": "sdar",
    "vocab_size": 10_000,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "initializer_range": 0.04,
}
_SHORT_CONTEXT = {"original_max_position_embeddings": 32}  # Queries past it are scaled.
GPU_NEMOTRON = (
    NEMOTRON_8B
    | GPU_MODEL
    | {"model_type": NEMOTRON_8B["model_type"]}
    | {"rope_parameters": NEMOTRON_8B["rope_parameters"] | _SHORT_CONTEXT}
)
GPU_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
_GROUPS = {"n_group": 4, "topk_group": 2, "num_shared_experts": 1, "first_k_dense_replace": 1}
# Each has as many query heads to a KV head as the real model.
GPU_FAMILIES = {
    "sdar": GPU_MODEL | {"num_attention_heads": 16, "num_key_value_heads": 4},
    "sdar_moe": GPU_MODEL | GPU_EXPERTS | {"model_type": "sdar_moe", "num_key_value_heads": 1},
    "llada": GPU_MODEL | {"model_type": "llada", "num_key_value_heads": 8},
    "dream": GPU_MODEL | {"model_type": "Dream", "num_attention_heads": 14},
    "llada2": GPU_MODEL | GPU_EXPERTS | _GROUPS | {"model_type": "llada2_moe"},
    "llada_moe": GPU_MODEL | GPU_EXPERTS | {"model_type": "llada_moe", "num_key_value_heads": 8},
    "fast_dllm": GPU_MODEL | {"model_type": "Fast_dLLM_Qwen", "num_attention_heads": 14},
}
