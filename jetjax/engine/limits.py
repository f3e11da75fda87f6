"""An `EngineConfig` made definite for one model on one device, and the shapes that follow."""

import dataclasses
import logging
from typing import Any

import jax

from jetjax import memory
from jetjax.config import EngineConfig
from jetjax.model.config import MAX_BLOCK_LENGTH
from jetjax.model.params import Params, require_concrete
from jetjax.model.transformer import count_weights
from pallas_kernels.backends import Backend, Problem, choose_backend

DRAW_ROWS = 512  # Rows of logits that exist at once.
_CPU_CACHE_BYTES = 2 << 30  # The default, since a CPU's memory is shared with everything else.
_DEFAULT_MEMORY_FRACTION = 0.9

logger = logging.getLogger("jetjax")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    max_sequences: int
    max_length: int
    max_step_tokens: int
    page_size: int
    num_pages: int
    prefix_cache: bool
    backend: Backend
    backend_reason: str
    smallest_bucket: int
    free_tokens: int  # A pass over this many tokens takes about as long as a pass over one.
    device: Any

    @property
    def table_width(self) -> int:
        """Pages of the longest sequence, whose last block may run past `max_length`."""
        return min(-(-(self.max_length + MAX_BLOCK_LENGTH) // self.page_size), self.num_pages)

    @property
    def step_capacity(self) -> int:
        """The padded size of the largest step, in whole draws."""
        largest = self.bucket(max(self.max_step_tokens, MAX_BLOCK_LENGTH))
        return largest + -largest % DRAW_ROWS

    def max_blocks(self, block_length: int) -> int:
        """The most blocks of one length in a step."""
        return min(self.max_sequences, self.step_capacity // block_length)

    def bucket(self, count: int) -> int:
        """The compiled size that serves `count` tokens or rows."""
        if self.smallest_bucket >= 32 and count <= 512:  # A tiny model's time goes into compiling.
            return next(size for size in (32, 128, 512) if size >= max(count, self.smallest_bucket))
        if count <= 256:
            return max(next_power_of_two(count), self.smallest_bucket)
        grain = 128 if count <= 1024 else next_power_of_two(count) // 4
        return count + -count % grain


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def default_max_sequences(device: Any) -> int:
    return 64 if device.platform == "cpu" else 256


def device_of(params: Params) -> Any:
    require_concrete(params, "generation")
    weight = params.weights["embedding"]
    if not isinstance(weight, jax.Array):
        return memory.default_device()
    if len(weight.devices()) > 1:
        raise ValueError(
            "generation runs on one device, and these weights are spread over several: "
            "use jax.device_put(params, device), or Engine.update_params"
        )
    return next(iter(weight.devices()))


def resolve_limits(params: Params, config: EngineConfig, wanted_pages: int | None = None) -> Limits:
    """Without `num_pages`, the cache gets `wanted_pages` if given and if memory allows."""
    model, device = params.config, device_of(params)
    max_length = config.max_length or model.max_position_embeddings
    if max_length > model.max_position_embeddings:
        raise ValueError(
            f"max_length ({max_length}) exceeds the model's max_position_embeddings "
            f"({model.max_position_embeddings})"
        )
    problem = Problem(params.dtype, model.head_dim, model.group_size, config.page_size)
    backend, reason = choose_backend(config.backend, device, problem)
    on_cpu = device.platform == "cpu"
    slow = backend == "xla" and config.backend == "auto" and not on_cpu
    logger.log(logging.WARNING if slow else logging.INFO, "%s backend: %s", backend, reason)

    # Padding costs a tiny model nothing, and every bucket costs a compilation.
    smallest_bucket = min(max(next_power_of_two(2**26 // count_weights(model) + 1), 8), 128)
    limits = Limits(
        max_sequences=config.max_sequences or default_max_sequences(device),
        max_length=max_length,
        max_step_tokens=config.max_step_tokens or (512 if on_cpu else 8192),
        page_size=config.page_size,
        num_pages=config.num_pages or 2**31,
        prefix_cache=config.prefix_cache,
        backend=backend,
        backend_reason=reason,
        smallest_bucket=smallest_bucket,
        free_tokens=smallest_bucket if on_cpu else 128,
        device=device,
    )
    page_bytes = config.page_size * model.cache_values_per_token * params.dtype.itemsize
    working = _working_bytes(params, limits)
    if config.num_pages is not None:
        what, needed = f"a cache of {config.num_pages:,} pages", config.num_pages * page_bytes
        memory.require_room(what, needed + working, device, "Lower num_pages or max_step_tokens")
        return limits
    advice = "Lower max_step_tokens, or free memory with jetjax.release()"
    memory.require_room("a step and a page of cache", working + page_bytes, device, advice)
    room = memory.free_bytes(device) - working
    if config.memory_fraction is not None or not on_cpu:
        room = int(room * (config.memory_fraction or _DEFAULT_MEMORY_FRACTION))
    else:
        room = room // 2 if wanted_pages else min(room // 2, _CPU_CACHE_BYTES)
    useful = wanted_pages or limits.max_sequences * limits.table_width
    return dataclasses.replace(limits, num_pages=max(min(useful, room // page_bytes), 1))


def _working_bytes(params: Params, limits: Limits) -> int:
    """A generous bound on a step's activations and logits."""
    model = params.config
    per_token = (4 * model.intermediate_size + 8 * model.hidden_size) * params.dtype.itemsize
    return limits.step_capacity * per_token + 3 * DRAW_ROWS * model.vocab_size * 4
