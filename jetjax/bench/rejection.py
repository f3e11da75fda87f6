"""Times the rejection sampler's kernels against its XLA reference."""

import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jetjax.bench.workloads import SDAR_4B
from pallas_kernels import rejection
from pallas_kernels.backends import Backend, Problem, choose_backend
from pallas_kernels.remask import RowSettings

HEADER = "rejection sampler        kernel        XLA  speed-up  accepted  backend"
_REQUESTS, _DRAFT_TOKENS, _CALLS = 128, 4, 100


class Timing(NamedTuple):
    workload: str
    seconds: float  # For one call.
    reference_seconds: float
    accepted: float  # The share of draft tokens.
    backend: str

    def row(self) -> str:
        own, reference = self.seconds * 1e6, self.reference_seconds * 1e6
        return (
            f"{self.workload:<21}{own:>7,.0f} us{reference:>8,.0f} us{reference / own:>9.2f}x"
            f"{self.accepted:>10.0%}  {self.backend}"
        )


def measure_rejection(
    requested: Backend | Literal["auto"], device: Any, runs: int, shrink: int
) -> Iterator[Timing]:
    sdar_4b = Problem(jnp.bfloat16, head_dims=(128,), group_size=4, page_size=64)
    backend = choose_backend(requested, device, sdar_4b).backends.sampling
    requests, vocab = (max(size // shrink, 2) for size in (_REQUESTS, SDAR_4B["vocab_size"]))
    drafts, target, bonus = _inputs(requests, vocab)
    allowed = jnp.ones((1, vocab), jnp.int8)
    cases = {
        "with probabilities": (drafts, target, bonus),
        "without": (drafts._replace(probabilities=None), target, bonus),
        "top-k and top-p": (drafts, _filtered(target), _filtered(bonus)),
    }
    for name, arguments in cases.items():
        calls = [
            functools.partial(_sample, *arguments, allowed, backend=each)
            for each in (backend, "xla")
        ]
        accepted = float(calls[0]().accepted.sum()) / len(drafts.tokens)
        own, reference = (_seconds(call, runs, max(_CALLS // shrink, 1)) for call in calls)
        yield Timing(name, own, reference, accepted, backend)


_sample = jax.jit(rejection.sample, static_argnames="backend")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _inputs(requests: int, vocab: int) -> tuple[Any, ...]:
    """Float32 logits, as the head gives them, and drafts from a noisy copy of those."""
    keys = iter(jax.random.split(jax.random.key(0), 6))

    def target(rows: int) -> rejection.Target:
        ones, zeros = jnp.ones(rows), jnp.zeros(rows, jnp.int32)
        settings = RowSettings(ones, zeros, ones, zeros, jax.random.bits(next(keys), (rows, 2)))
        logits = 8 * jax.random.normal(next(keys), (rows, vocab))
        return rejection.Target(logits, settings, -jnp.inf * ones)

    verified, bonus = target(requests * _DRAFT_TOKENS), target(requests)
    noisy = verified.logits + 0.5 * jax.random.normal(next(keys), verified.logits.shape)
    offsets = _DRAFT_TOKENS * jnp.arange(requests + 1)
    tokens = jax.random.categorical(next(keys), noisy)
    return rejection.Drafts(tokens, offsets, jax.nn.softmax(noisy)), verified, bonus


def _filtered(target: rejection.Target) -> rejection.Target:
    settings = target.settings
    top_k, top_p = jnp.full_like(settings.top_k, 20), jnp.full_like(settings.top_p, 0.95)
    return rejection.Target(target.logits, settings._replace(top_k=top_k, top_p=top_p))


def _seconds(call: Any, runs: int, calls: int) -> float:
    """The median over runs of many calls in a row, so that starting one overlaps the last."""
    jax.block_until_ready(call())
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()  # A result that was kept would move the next one's, and its CUDA graph with it.
        jax.block_until_ready(call())
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)
