"""The shapes of the KV cache, and how many of its pages fit on a device."""

import bisect
from typing import Any

import jax

from jetjax import memory
from jetjax.config import EngineConfig
from jetjax.engine.programs.buckets import DRAW_ROWS
from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.model.config import MAX_BLOCK_LENGTH
from jetjax.model.gemma_config import longest_canvas
from jetjax.model.params import Params
from pallas_kernels.attention import page_shapes
from pallas_kernels.norm import FLOAT8

_CPU_CACHE_BYTES = 2 << 30  # The default, since a CPU's memory is shared with everything else.
_DEFAULT_MEMORY_FRACTION = 0.9


def cache_shapes(params: Params, config: ResolvedConfig, layer: int, pages: int) -> Any:
    """The shapes of a layer's cache, over all tensor shards.

    Where those outnumber the KV heads, each has a copy of one.
    """
    heads, head_dim = params.config.kv_shape(layer)
    shape = (pages, max(heads, config.placement.shards.tensor), 2, config.page_size, head_dim)
    dtype = FLOAT8 if config.float8_cache else params.dtype
    return page_shapes(shape, dtype, biased=params.config.family.qkv_bias)


def count_pages(
    params: Params, config: EngineConfig, resolved: ResolvedConfig, wanted_pages: int | None
) -> int:
    """The pages that `config` asks for, or else as many as are useful and fit beside a step."""
    device, shards = resolved.placement.device, resolved.placement.shards
    page_bytes = [0, 0]  # Of the layers that see all keys, and of the sliding ones.
    for layer in range(params.config.num_hidden_layers):
        for array in jax.tree.leaves(cache_shapes(params, resolved, layer, pages=1)):
            page_bytes[params.config.slides(layer)] += (
                array.size * array.dtype.itemsize // shards.tensor
            )

    def cache_bytes(pages: int) -> int:
        return pages * page_bytes[0] + min(pages, resolved.window_pages) * page_bytes[1]

    working = _working_bytes(params, resolved)
    if config.num_pages is not None:
        what, needed = f"a cache of {config.num_pages:,} pages", cache_bytes(config.num_pages)
        memory.require_room(what, needed + working, device, "Lower num_pages or max_step_tokens")
        return config.num_pages
    advice = "Lower max_step_tokens, or free memory with jetjax.release()"
    memory.require_room("a step and a page of cache", working + cache_bytes(1), device, advice)
    room = memory.free_bytes(device) - working
    if config.memory_fraction is not None or device.platform != "cpu":
        room = int(room * (config.memory_fraction or _DEFAULT_MEMORY_FRACTION))
    else:
        room = room // 2 if wanted_pages else min(room // 2, _CPU_CACHE_BYTES)
    longest = -(-(resolved.max_length + MAX_BLOCK_LENGTH) // config.page_size)
    useful = wanted_pages or resolved.max_sequences * longest
    return max(bisect.bisect_right(range(1, useful + 1), room, key=cache_bytes), 1)


def _working_bytes(params: Params, resolved: ResolvedConfig) -> int:
    """A generous bound on a step's activations and logits, the slots and their allowed tokens."""
    model = params.config
    per_token = model.activations_per_token * params.dtype.itemsize
    by_id = (13 * DRAW_ROWS + 2 * resolved.masked_slots) * model.vocab_size
    slots = 8 * resolved.num_slots * resolved.slot_length
    if model.gemma:  # Self-conditioning.
        slots += 4 * resolved.num_slots * longest_canvas(model.block_length) * model.hidden_size
    return resolved.step_capacity * per_token + by_id + slots
