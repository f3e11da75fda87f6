"""Chooses an engine's sizes from its `EngineConfig`, its model, its work and the free memory."""

import bisect
import dataclasses
import heapq
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jetjax.config import EngineConfig
from jetjax.engine.resolved_config import DEFAULT_CANVAS, ResolvedConfig, default_max_sequences
from jetjax.model.config import MAX_BLOCK_LENGTH, ModelConfig
from jetjax.model.gemma_config import longest_canvas
from jetjax.model.params import Params
from jetjax.model.placed import announce_backend, placement_of
from jetjax.model.sharding import problem_of
from jetjax.model.weights import count_weights, idle_weights
from jetjax.runtime import hosts, memory
from jetjax.runtime.buckets import MAX_LOGIT_ROWS, Buckets, next_power_of_two
from pallas_kernels.attention import page_shapes
from pallas_kernels.grouped_matmul.reference import MOST_GATHERED
from pallas_kernels.grouped_matmul.tiling import room_for
from pallas_kernels.norm import FLOAT8

GPU_STEP_TOKENS, _CPU_STEP_TOKENS = 8192, 512
# The tokens of a pass and the rows of logits, from the most free memory to the least.
_GPU_STEPS = ((GPU_STEP_TOKENS, MAX_LOGIT_ROWS), (4096, 512), (2048, 256), (1024, 256), (512, 128))
_FREE_TOKENS = 128  # Up to here, a GPU spends a pass on reading the weights.
_USUAL_CONTEXT = 32_768
# A CPU compiles a bucket in less time than a padded step of a real model takes.
SLOW_TO_COMPILE = {"gpu"}

_CPU_CACHE_BYTES = 2 << 30  # The default, since a CPU's memory is shared with everything else.
_DEFAULT_MEMORY_FRACTION = 0.9
_LEAST_SHARE_OF_THE_CACHE = 2 / 3  # Of the free memory. A step shrinks to leave the cache this.
_BYTES_PER_LOGIT = 12  # In float32: the head's result, an adjusted copy, and a filter's scratch.
_SMALL_CACHE = 4096  # Tokens.

logger = logging.getLogger("jetjax")


class Demand(NamedTuple):
    """What known requests need of each replica. It is rounded up, since each size is compiled."""

    sequences: int = 32  # The defaults are the minimum.
    length: int = 4096
    pages: int = 64

    @classmethod
    def of(cls, params: Params, config: EngineConfig, lengths: Sequence[int]) -> "Demand":
        """The demand of samples that each take one of `lengths` positions in the cache."""
        placement, pages = placement_of(params), [-(-n // config.page_size) for n in lengths]
        most = config.max_sequences or default_max_sequences(placement.device)
        sequences = min(-(-len(lengths) // placement.shards.data), most)
        needed = (sequences, max(lengths) + 1, sum(heapq.nlargest(sequences, pages)))
        return cls(*map(next_power_of_two, needed)).covering(cls())

    def covering(self, other: "Demand") -> "Demand":
        return Demand(*map(max, self, other))

    def coarse(self, params: Params) -> "Demand":
        """Rounds up further where compiling is slow, so that later calls seldom outgrow it.

        Past the least demand, the slots and the length take their usual sizes at once.
        """
        device = placement_of(params).device
        if self == Demand() or device.platform not in SLOW_TO_COMPILE:
            return self
        length = DEFAULT_CANVAS if params.config.full_attention else _USUAL_CONTEXT
        power_of_four = self.pages << (self.pages.bit_length() + 1) % 2
        return self.covering(Demand(default_max_sequences(device), length, power_of_four))


def resolve(params: Params, config: EngineConfig, demand: Demand | None) -> ResolvedConfig:
    """Fits the sizes that `config` leaves open to `demand`, or else to the model and the device."""
    model, placement = params.config, placement_of(params)
    device, context = placement.device, model.max_position_embeddings
    sequences, length = default_max_sequences(device), context
    if demand:
        sequences, length = min(demand.sequences, sequences), min(demand.length, context)
    elif model.full_attention:
        length = min(context, DEFAULT_CANVAS)
    if (max_length := config.max_length or length) > context:
        raise ValueError(
            f"max_length ({max_length}) exceeds the model's max_position_embeddings ({context})"
        )
    problem = problem_of(model, params.dtype, placement.shards, config.page_size)
    problem = problem._replace(
        float8_cache=config.cache_dtype is not None, quantize=params.quantize
    )
    backends, reason = announce_backend(config.backend, device, problem)
    on_cpu = device.platform == "cpu"

    # Padding costs a tiny model nothing, and every bucket costs a compilation.
    smallest = min(max(next_power_of_two(2**26 // count_weights(model) + 1), 8), 128)
    if not on_cpu:  # On a GPU, 16 tokens take no longer than one.
        smallest = max(smallest, 16)
    tiny = smallest >= 32
    if model.experts:  # The experts' kernels skip padding, and take long to compile.
        smallest = max(smallest, 32)
    speculation_tokens = config.speculation_tokens or (512 if tiny else 64 if on_cpu else 256)
    active = count_weights(model) - idle_weights(model, tokens=1)

    def with_step(tokens: int, max_logit_rows: int) -> ResolvedConfig:
        most = sequences
        if model.gemma:  # More canvases than fill a pass would only hold more of the cache.
            most = min(most, max(tokens // model.resolve_block_length(None), 1))
        most = min(config.max_sequences or most, tokens)  # Each sequence needs a token of the pass.
        return ResolvedConfig(
            max_sequences=most,
            # Spare slots cost a CPU nothing, and let its engines share programs. With only one
            # slot, XLA would launch a dozen copies of single numbers in each step on a GPU.
            slots_per_replica=max(most, default_max_sequences(device) if on_cpu else 2),
            max_length=max_length,
            # A last block may run past `max_length`.
            longest_slot=max(max_length, min(context, Demand().length)) + MAX_BLOCK_LENGTH,
            max_step_tokens=tokens,
            page_size=config.page_size,
            num_pages=config.num_pages or 2**31,
            prefix_cache=config.prefix_cache,
            backends=backends,
            backend_reason=reason,
            buckets=Buckets(
                smallest, free_tokens=smallest if on_cpu else _FREE_TOKENS, tiny_model=tiny
            ),
            speculation_tokens=min(speculation_tokens, tokens, max_logit_rows),
            longest_span=_longest_span(model, max_length),
            usual_block_length=model.block_length or 1,
            placement=placement,
            max_logit_rows=max_logit_rows,
            float8_cache=problem.float8_cache,
            sliding_window=model.gemma.sliding_window if model.gemma else 0,
            pads_blocks=model.family.time_schedule,
            compiles_slowly=device.platform in SLOW_TO_COMPILE and not tiny,
            batch_invariant=params.dtype.itemsize == 2 and "xla" not in backends,
            pass_overhead=_FREE_TOKENS * count_weights(model) // active,
            # Without Mosaic, a coarse bucket costs a single sequence a tenth of its speed.
            bucket_for_one_sequence=not on_cpu and backends.matmul != "mosaic",
        )

    steps = [with_step(*step) for step in _step_sizes(config, on_cpu=on_cpu)]
    return fit_to_memory(params, config, steps, demand.pages if demand else None)


def _step_sizes(config: EngineConfig, *, on_cpu: bool) -> Iterator[tuple[int, int]]:
    """The tokens of a pass and the rows of logits that `config` allows, from the largest down."""
    if on_cpu:
        yield config.max_step_tokens or _CPU_STEP_TOKENS, MAX_LOGIT_ROWS
        return
    fewest_tokens = min(config.max_sequences or 1, GPU_STEP_TOKENS)
    fewest_rows = min(next_power_of_two(config.speculation_tokens or 1), MAX_LOGIT_ROWS)
    for tokens, rows in _GPU_STEPS:
        yield config.max_step_tokens or max(tokens, fewest_tokens), max(rows, fewest_rows)


def _longest_span(model: ModelConfig, max_length: int) -> int:
    """A block, plus the canvas that it attends to or the block that predicts its first token."""
    if model.full_attention:
        return MAX_BLOCK_LENGTH + max_length
    return MAX_BLOCK_LENGTH * (1 + (model.seeded or (model.family.shifted and not model.causal)))


def cache_shapes(params: Params, config: ResolvedConfig, layer: int, pages: int) -> Any:
    """The shapes of a layer's cache, over all tensor shards.

    If there are more shards than KV heads, each shard holds a copy of one head.
    """
    heads, head_dim = params.config.kv_shape(layer)
    shape = (pages, max(heads, config.placement.shards.tensor), 2, config.page_size, head_dim)
    dtype = FLOAT8 if config.float8_cache else params.dtype
    return page_shapes(shape, dtype, biased=params.config.family.qkv_bias)


def fit_to_memory(
    params: Params, config: EngineConfig, steps: Sequence[ResolvedConfig], wanted_pages: int | None
) -> ResolvedConfig:
    """Shares the free memory between a step and the cache.

    `steps` differ in the size of a step, from the largest down. This takes the first that leaves
    room for the cache. The cache gets `config.num_pages`, or else all useful pages that fit.
    """
    device, fraction = steps[0].placement.device, config.memory_fraction or _DEFAULT_MEMORY_FRACTION
    free = memory.free_bytes(device)
    if steps[0].placement.spans_hosts:
        free = min(hosts.gather(free >> 20)) << 20
    for resolved in steps:
        cache_bytes, working = _cache_bytes_for(params, resolved), working_bytes(params, resolved)
        longest = -(-(resolved.max_length + MAX_BLOCK_LENGTH) // config.page_size)
        useful = config.num_pages or wanted_pages or resolved.max_sequences * longest
        wanted: float = cache_bytes(useful)
        if not config.num_pages:
            wanted = min(wanted / _DEFAULT_MEMORY_FRACTION, free * _LEAST_SHARE_OF_THE_CACHE)
        if working + wanted <= free:
            break

    if config.num_pages:
        what, advice = f"a cache of {useful:,} pages", "Lower num_pages or max_step_tokens"
        memory.require_room(what, working + cache_bytes(useful), device, advice)
        return resolved
    advice = "Lower max_step_tokens or max_length, or free memory with jetjax.release()"
    if smaller := {None: "fp8", "fp8": "int4"}.get(params.quantize):
        how = f'quantize="{smaller}" (--quantize {smaller})'
        advice = f"The weights would take less with {how}. {advice}"
    memory.require_room("a step and a page of cache", working + cache_bytes(1), device, advice)
    room = free - working
    if config.memory_fraction is not None or device.platform != "cpu":
        room = int(room * fraction)
    else:
        room = room // 2 if wanted_pages else min(room // 2, _CPU_CACHE_BYTES)
    num_pages = max(bisect.bisect_right(range(1, useful + 1), room, key=cache_bytes), 1)
    resolved = dataclasses.replace(resolved, num_pages=num_pages)
    short_of_memory = num_pages < useful and not config.memory_fraction
    if short_of_memory and resolved.cache_positions < _SMALL_CACHE:
        tokens = f"{resolved.cache_positions:,}"
        logger.warning("the free memory holds a cache of only %s tokens. %s", tokens, advice)
    return resolved


def working_bytes(params: Params, resolved: ResolvedConfig) -> int:
    """A bound on a step's activations and logits, the slots and their allowed tokens."""
    model = params.config
    masks = 2 * resolved.vocab_mask_slots + MAX_LOGIT_ROWS
    by_id = (_BYTES_PER_LOGIT * resolved.max_logit_rows + masks) * model.vocab_size
    slots = 8 * resolved.num_slots * resolved.slot_length
    if model.gemma:  # Self-conditioning.
        slots += 4 * resolved.num_slots * longest_canvas(model.block_length) * model.hidden_size
    return pass_bytes(params, resolved) + by_id + slots


def pass_bytes(params: Params, resolved: ResolvedConfig) -> int:
    """A bound on the largest pass's activations. `make test-cards` checks it against XLA's plan."""
    model, itemsize = params.config, params.dtype.itemsize
    # XLA's float8 matmul gives its sums in float32.
    on_xla = resolved.backends.matmul == "xla"
    gate_and_up = 4 if params.quantize == "fp8" and on_xla else itemsize
    tokens, on_accelerator = resolved.step_capacity, resolved.placement.device.platform != "cpu"
    mlp = tokens * (2 * gate_and_up + itemsize) * model.intermediate_size
    if experts := model.experts:
        backend = resolved.backends.experts
        rows = room_for(tokens, experts.num_experts_per_tok, experts.num_experts, backend).rows
        rows += tokens * experts.num_shared_experts
        values = rows * (experts.moe_intermediate_size + 2 * model.hidden_size)
        gathered = 2 * MOST_GATHERED if backend == "xla" and on_accelerator else 0
        mlp = max(mlp, (values + gathered) * itemsize)
    if params.quantize == "int4" and on_xla:  # The gate, the up and the down projection, unpacked.
        mlp += 3 * model.intermediate_size * model.hidden_size * itemsize
    return mlp + tokens * 5 * model.hidden_size * itemsize


def _cache_bytes_for(params: Params, resolved: ResolvedConfig) -> Callable[[int], int]:
    """A function from a number of pages to their bytes on one device."""
    page_bytes = [0, 0]  # For the full-attention layers, and for the sliding ones.
    for layer in range(params.config.num_hidden_layers):
        for array in jax.tree.leaves(cache_shapes(params, resolved, layer, pages=1)):
            size = array.size * array.dtype.itemsize // resolved.placement.shards.tensor
            page_bytes[params.config.slides(layer)] += size
    return lambda pages: pages * page_bytes[0] + min(pages, resolved.sliding_pages) * page_bytes[1]
