"""How large an engine is: its `EngineConfig`, made definite for a model and for the work."""

import bisect
import dataclasses
import heapq
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jetjax import hosts, memory
from jetjax.config import EngineConfig
from jetjax.engine.programs.buckets import DRAW_ROWS, Buckets, next_power_of_two
from jetjax.model.config import MAX_BLOCK_LENGTH, ModelConfig
from jetjax.model.gemma_config import longest_canvas
from jetjax.model.layer import SMALL_PASS
from jetjax.model.params import Params, require_concrete
from jetjax.model.sharding import Placement, problem_of
from jetjax.model.weights import count_weights, idle_weights
from pallas_kernels.attention import page_shapes
from pallas_kernels.backends import Backend, choose_backend
from pallas_kernels.norm import FLOAT8

GPU_STEP_TOKENS = 8192
_LONG_PASS = 4096  # Tokens. In a shorter one, a smaller last layer is not worth compiling.
_CPU_CACHE_BYTES = 2 << 30  # The default, since a CPU's memory is shared with everything else.
_DEFAULT_MEMORY_FRACTION = 0.9
_DEFAULT_CANVAS = 8192  # Under full attention a step needs room for the longest sequence, whole.
_USUAL_CONTEXT = 32_768
# What an H200 computes in the 6 s that a bucket takes to compile. A CPU compiles one in less time
# than a padded step of a real model takes, so there it costs nothing.
COMPILE_FLOPS = {"gpu": 3.5e15}

logger = logging.getLogger("jetjax")


class Demand(NamedTuple):
    """What known work needs of each replica. Rounded well up, since each size is compiled anew."""

    sequences: int = 32  # The defaults are the least.
    length: int = 4096
    pages: int = 64

    @classmethod
    def of(cls, params: Params, config: EngineConfig, lengths: Sequence[int]) -> "Demand":
        """The demand of samples that each take one of `lengths` positions in the cache."""
        placement, pages = placement_of(params), [-(-n // config.page_size) for n in lengths]
        most = config.max_sequences or _default_max_sequences(placement.device)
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
        if self == Demand() or device.platform not in COMPILE_FLOPS:
            return self
        length = _DEFAULT_CANVAS if params.config.full_attention else _USUAL_CONTEXT
        power_of_four = self.pages << (self.pages.bit_length() + 1) % 2
        return self.covering(Demand(_default_max_sequences(device), length, power_of_four))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResolvedConfig:
    """Sequences, tokens and pages are counted for each replica."""

    max_sequences: int
    slots_per_replica: int
    max_length: int
    longest_slot: int  # Tokens, if the cache holds as many.
    max_step_tokens: int
    page_size: int
    num_pages: int
    prefix_cache: bool
    backend: Backend
    backend_reason: str
    buckets: Buckets
    speculation_tokens: int  # Drafts and guesses fill a pass up to this size.
    longest_span: int  # That cannot be split between passes.
    usual_block_length: int
    placement: Placement
    float8_cache: bool = False
    window: int = 0  # Of the sliding layers, if there are any.
    pads_blocks: bool = False  # See `Code.width`.
    # What it costs to compile a bucket, as tokens of a pass and as rows of a draw.
    pass_price: int = 0
    draw_price: int = 0
    pass_overhead: int = 0  # What reading the weights costs a pass, as tokens.

    @property
    def replicas(self) -> int:
        return self.placement.shards.data

    @property
    def num_slots(self) -> int:
        return self.replicas * self.slots_per_replica

    @property
    def cache_positions(self) -> int:
        return self.num_pages * self.page_size

    @property
    def slot_length(self) -> int:
        """The tokens that a slot holds.

        Only a long context is cut to what the cache holds, so small engines share shapes.
        """
        held = max(self.cache_positions + 1, _DEFAULT_CANVAS)
        return min(self.longest_slot, held)

    @property
    def table_width(self) -> int:
        """Pages of the longest sequence."""
        return min(-(-self.slot_length // self.page_size), self.num_pages)

    @property
    def window_pages(self) -> int:
        """The sliding layers': each sequence's window and two blocks, and a pass of prompts."""
        each = -(-(self.window + 2 * self.usual_block_length) // self.page_size) + 2
        longest_pass = max(self.max_step_tokens, 2 * longest_canvas(self.usual_block_length))
        return min(self.max_sequences * each - -longest_pass // self.page_size, self.num_pages)

    @property
    def masked_slots(self) -> int:
        """The slots that the table of allowed tokens has rows for. Most engines share this."""
        return max(self.num_slots, _default_max_sequences(self.placement.device))

    @property
    def step_capacity(self) -> int:
        """The padded size of the largest pass, in whole draws."""
        largest = self.buckets.size(max(self.max_step_tokens, self.longest_span))
        return largest + -largest % DRAW_ROWS

    @property
    def compiles_ahead(self) -> bool:
        """Whether compiling is slow here, and the host has cores to spare for it."""
        return bool(self.pass_price) and not self.placement.spans_hosts

    @property
    def memory_advice(self) -> str:
        return (
            f"In an EngineConfig, lower max_step_tokens (now {self.max_step_tokens:,}) or "
            f"max_sequences (now {self.max_sequences:,}), or shrink the cache with memory_fraction "
            f"or num_pages (now {self.num_pages:,})"
        )

    def last_rows(self, size: int) -> int | None:
        """How many of a pass's tokens may finish the last layer, or None for all.

        It is a usual block for each sequence, so that most passes of one size share a program.
        """
        rows = self.buckets.size(self.max_sequences * self.usual_block_length)
        return rows if size >= max(_LONG_PASS, 4 * rows) and not self.window else None

    def most_blocks(self, block_length: int) -> int:
        """How many sequences with such blocks can draw in one pass, over all replicas.

        A block that is padded to this length has over half of it.
        """
        shortest = block_length // 2 + 1 if self.pads_blocks else block_length
        return self.replicas * min(self.slots_per_replica, self.step_capacity // shortest)


def _default_max_sequences(device: Any) -> int:
    return 64 if device.platform == "cpu" else 256


def placement_of(params: Params) -> Placement:
    require_concrete(params, "generation")
    placement = Placement.of(params.weights, params.config)
    if placement.shards.expert > 1 and not params.config.sparse_layers:
        raise ValueError(
            f"the mesh does not fit the model: expert={placement.shards.expert} has 0 experts to "
            "divide, so its devices would all do the same work. Use tensor or data"
        )
    return placement


def resolve(params: Params, config: EngineConfig, demand: Demand | None) -> ResolvedConfig:
    """What `config` leaves open is fitted to `demand`, or without one to the model and device."""
    model, placement = params.config, placement_of(params)
    device, context = placement.device, model.max_position_embeddings
    sequences, length = _default_max_sequences(device), context
    if demand:
        sequences, length = min(demand.sequences, sequences), min(demand.length, context)
    elif model.full_attention:
        length = min(context, _DEFAULT_CANVAS)
    if (max_length := config.max_length or length) > context:
        raise ValueError(
            f"max_length ({max_length}) exceeds the model's max_position_embeddings ({context})"
        )
    problem = problem_of(model, params.dtype, placement.shards, config.page_size)
    problem = problem._replace(float8_cache=config.cache_dtype is not None)
    backend, reason = choose_backend(config.backend, device, problem)
    on_cpu = device.platform == "cpu"
    slow = backend == "xla" and config.backend == "auto" and not on_cpu
    logger.log(logging.WARNING if slow else logging.INFO, "%s backend: %s", backend, reason)

    # Padding costs a tiny model nothing, and every bucket costs a compilation.
    smallest = min(max(next_power_of_two(2**26 // count_weights(model) + 1), 8), 128)
    if not on_cpu:  # A pass over these takes no longer than one over fewer.
        smallest = max(smallest, 16)
    tiny = smallest >= 32
    if model.experts:  # They skip the padding, and take long to compile.
        smallest = max(smallest, 32)
    max_step_tokens = config.max_step_tokens or (512 if on_cpu else GPU_STEP_TOKENS)
    if model.gemma:  # More canvases than fill a pass would only hold more of the cache.
        sequences = min(sequences, max(max_step_tokens // model.resolve_block_length(None), 1))
    sequences = min(config.max_sequences or sequences, max_step_tokens)  # Each needs a token.
    speculation_tokens = config.speculation_tokens or (512 if tiny else 64 if on_cpu else 256)
    flops = 0 if tiny else COMPILE_FLOPS.get(device.platform, 0) * placement.shards.tensor
    active = count_weights(model) - idle_weights(model, tokens=1)
    resolved = ResolvedConfig(
        max_sequences=sequences,
        # Spare slots cost a CPU nothing, and let its engines share programs.
        slots_per_replica=max(sequences, on_cpu * _default_max_sequences(device)),
        max_length=max_length,
        # A last block may run past `max_length`.
        longest_slot=max(max_length, min(context, Demand().length)) + MAX_BLOCK_LENGTH,
        max_step_tokens=max_step_tokens,
        page_size=config.page_size,
        num_pages=config.num_pages or 2**31,
        prefix_cache=config.prefix_cache,
        backend=backend,
        backend_reason=reason,
        buckets=Buckets(smallest, free_tokens=smallest if on_cpu else SMALL_PASS, tiny_model=tiny),
        speculation_tokens=min(speculation_tokens, max_step_tokens, DRAW_ROWS),
        longest_span=_longest_span(model, max_length),
        usual_block_length=model.block_length or 1,
        placement=placement,
        float8_cache=problem.float8_cache,
        window=model.gemma.sliding_window if model.gemma else 0,
        pads_blocks=model.family.time_schedule,
        pass_price=int(flops / (2 * active)),
        draw_price=int(flops / (2 * model.vocab_size * model.hidden_size)),
        pass_overhead=SMALL_PASS * count_weights(model) // active,
    )
    num_pages = _count_pages(params, config, resolved, demand.pages if demand else None)
    if placement.spans_hosts:
        num_pages = min(hosts.gather(num_pages))
    return dataclasses.replace(resolved, num_pages=num_pages)


def _longest_span(model: ModelConfig, max_length: int) -> int:
    """A block, with the canvas that it sees or with the block that its first token is read off."""
    if model.full_attention:
        return MAX_BLOCK_LENGTH + max_length
    return MAX_BLOCK_LENGTH * (1 + (model.family.shifted and not model.causal))


def cache_shapes(params: Params, config: ResolvedConfig, layer: int, pages: int) -> Any:
    """The shapes of a layer's cache, over all tensor shards.

    Where those outnumber the KV heads, each has a copy of one.
    """
    heads, head_dim = params.config.kv_shape(layer)
    shape = (pages, max(heads, config.placement.shards.tensor), 2, config.page_size, head_dim)
    dtype = FLOAT8 if config.float8_cache else params.dtype
    return page_shapes(shape, dtype, biased=params.config.family.qkv_bias)


def _count_pages(
    params: Params, config: EngineConfig, resolved: ResolvedConfig, wanted_pages: int | None
) -> int:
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
