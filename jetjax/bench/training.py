"""What the gradients of `replay` and `diffusion_loss` cost, for all weights and for a LoRA."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jetjax import lora
from jetjax.bench.roofline import Ceilings
from jetjax.bench.scoring import matmul_flops
from jetjax.model.params import Params
from jetjax.training.batch import ReplayBatch
from jetjax.training.loss import diffusion_loss
from jetjax.training.replay import replay

HEADER = "gradient          seconds  compile  temporaries  gradient  matmul rate"

_ROWS, _PROMPT_TOKENS, _NEW_TOKENS, _RANK = 8, 256, 512, 16
_LOSS_LENGTHS = (512, 1024)
_LOSS_TOKENS = 8192


class Result(NamedTuple):
    workload: str
    seconds: float  # The median of the runs.
    compile_seconds: float
    temporary_bytes: int  # As the compiler plans them.
    gradient_bytes: int
    matmul_share: float | None = None  # Without attention, and without recomputed layers.

    def row(self) -> str:
        share = "" if self.matmul_share is None else f"{self.matmul_share:>13.0%}"
        return (
            f"{self.workload:<16}{self.seconds:>9.2f}{self.compile_seconds:>7.1f} s"
            f"{self.temporary_bytes / 1e9:>10.1f} GB{self.gradient_bytes / 1e9:>7.2f} GB{share}"
        )


def measure_gradients(params: Params, runs: int, shrink: int) -> Iterator[Result]:
    """Times `replay`'s gradient on random rows, in which every token has a step of its own."""
    rows, prompt, new = (max(size // shrink, 1) for size in (_ROWS, _PROMPT_TOKENS, _NEW_TOKENS))
    tokens = np.random.default_rng(0).integers(params.config.vocab_size, size=(rows, prompt + new))
    steps = [[0] * prompt + list(range(1, new + 1))] * rows
    batch = ReplayBatch.from_tokens(tokens, steps, block_length=params.config.block_length or new)

    def whole(params: Params, batch: ReplayBatch) -> jax.Array:
        return replay(params, batch).sum()

    def adapted(adapter: lora.Adapter, params: Params, batch: ReplayBatch) -> jax.Array:
        return whole(lora.merge(params, adapter), batch)

    yield _measure("replay", whole, runs, params, batch)
    yield _measure("replay-lora", adapted, runs, lora.init(params, _RANK), params, batch)


def measure_losses(params: Params, runs: int, shrink: int, ceilings: Ceilings) -> Iterator[Result]:
    """Times the gradient of `diffusion_loss` for all weights, on random rows with no prompt."""
    config = params.config

    def loss(params: Params, tokens: jax.Array) -> jax.Array:
        return diffusion_loss(params, tokens, np.ones(tokens.shape, bool), jax.random.key(0))

    for length in _LOSS_LENGTHS:
        shape = (max(size // shrink, 1) for size in (_LOSS_TOKENS // length, length))
        tokens = np.random.default_rng(0).integers(config.vocab_size, size=tuple(shape))
        result = _measure(f"loss-{length}", loss, runs, params, tokens)
        scored = tokens.size * (2 if config.family.loss == "complementary" else 1)
        copies = 1 if config.full_attention else 2  # The clean text runs beside the masked text.
        flops = 3 * matmul_flops(config, copies * scored, scored) / result.seconds
        yield result._replace(matmul_share=flops / ceilings.flops)


def _measure(name: str, loss: Callable[..., jax.Array], runs: int, *arguments: Any) -> Result:
    start = time.perf_counter()
    gradient = jax.jit(jax.grad(loss)).lower(*arguments).compile()
    compile_seconds, times = time.perf_counter() - start, []
    for _ in range(1 + runs):
        start = time.perf_counter()
        jax.block_until_ready(gradient(*arguments))
        times.append(time.perf_counter() - start)
    planned: Any = gradient.memory_analysis()
    sizes = (planned.temp_size_in_bytes, planned.output_size_in_bytes)
    return Result(name, statistics.median(times[1:]), compile_seconds, *sizes)
