"""An `EngineConfig` made definite for one model where it is placed, and the shapes that follow."""

import dataclasses
import logging
from typing import Any

import numpy as np

from jetjax import devices, hosts, memory
from jetjax.config import EngineConfig
from jetjax.model.config import MAX_BLOCK_LENGTH, ModelConfig
from jetjax.model.layer import SMALL_PASS
from jetjax.model.params import Params, require_concrete
from jetjax.model.sharding import Placement
from jetjax.model.shards import Shards
from jetjax.model.transformer import count_weights
from pallas_kernels.backends import Backend, Problem, choose_backend

DRAW_ROWS = 512  # Rows of logits that exist at once in a replica.
GPU_STEP_TOKENS = 8192
_LONG_PASS = 4096  # Tokens. In a shorter one, a smaller last layer is not worth compiling.
_CPU_CACHE_BYTES = 2 << 30  # The default, since a CPU's memory is shared with everything else.
_DEFAULT_MEMORY_FRACTION = 0.9
_DEFAULT_CANVAS = 8192  # Under full attention a step needs room for the longest sequence, whole.

logger = logging.getLogger("jetjax")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """Sequences, tokens and pages are counted for each replica."""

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
    speculation_tokens: int  # Drafts and branches fill a pass up to this size.
    fewest_guessers: int  # Requests that guess together are padded to at least this many.
    longest_span: int  # That cannot be split.
    usual_block_length: int
    placement: Placement

    @property
    def replicas(self) -> int:
        return self.placement.shards.data

    @property
    def compiles_ahead(self) -> bool:
        """Where compiling is slow, and the host has cores to spare."""
        on_gpu, alone = self.placement.device.platform == "gpu", not self.placement.spans_hosts
        return on_gpu and alone and self.replicas == 1 and self.smallest_bucket < 32

    @property
    def table_width(self) -> int:
        """Pages of the longest sequence, whose last block may run past `max_length`."""
        return min(-(-(self.max_length + MAX_BLOCK_LENGTH) // self.page_size), self.num_pages)

    @property
    def step_capacity(self) -> int:
        """The padded size of the largest step, in whole draws."""
        largest = self.bucket(max(self.max_step_tokens, self.longest_span))
        return largest + -largest % DRAW_ROWS

    @property
    def most_masks(self) -> int:
        """Of grammars, in one draw."""
        return self.replicas * min(self.max_sequences, self.step_capacity)

    @property
    def memory_advice(self) -> str:
        return (
            f"In an EngineConfig, lower max_step_tokens (now {self.max_step_tokens:,}) or "
            f"max_sequences (now {self.max_sequences:,}), or shrink the cache with memory_fraction "
            f"or num_pages (now {self.num_pages:,})"
        )

    def launches_aside(self, tokens: int) -> bool:
        """Whether the host has enough work beside starting a pass to pay for waking a thread."""
        on_gpu = self.placement.device.platform == "gpu"
        return on_gpu and tokens > self.free_tokens and not devices.dispatches_aside()

    def last_rows(self, size: int, logit_tokens: int) -> int | None:
        """How many of a pass's tokens finish the last layer, or None for all.

        It is a usual block for each sequence, so that most passes of one size share a program.
        """
        rows = self.bucket(self.max_sequences * self.usual_block_length)
        return rows if logit_tokens <= rows and size >= max(_LONG_PASS, 4 * rows) else None

    def padded_blocks(self, count: int, block_length: int) -> int:
        """The most blocks of one length in a step, over all replicas: with branches if need be."""
        most = self.replicas * min(self.max_sequences, self.step_capacity // block_length)
        branches = self.replicas * self.speculation_tokens // block_length
        return most if count <= most else most + branches

    def buckets(self, most: int) -> list[int]:
        """Those up to the one that serves `most`, from the largest down."""
        sizes = [0]
        while sizes[-1] < most:
            sizes.append(self.bucket(sizes[-1] + 1))
        return sizes[:0:-1]

    def bucket(self, count: int) -> int:
        """The compiled size that serves `count` tokens or rows."""
        if self.smallest_bucket >= 32 and count <= 512:  # Padding is cheaper than compiling.
            return next(size for size in (32, 128, 512) if size >= max(count, self.smallest_bucket))
        if self.smallest_bucket < count <= 64 < self.free_tokens:
            return 64
        if count <= 256:
            return max(next_power_of_two(count), self.smallest_bucket)
        grain = 128 if count <= 1024 else next_power_of_two(count) // 4
        return count + -count % grain


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def default_max_sequences(device: Any) -> int:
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


def resolve_limits(params: Params, config: EngineConfig, wanted_pages: int | None = None) -> Limits:
    """Without `num_pages`, the cache gets `wanted_pages` if given and if memory allows."""
    model, placement = params.config, placement_of(params)
    device, shards = placement.device, placement.shards
    max_length = config.max_length or model.max_position_embeddings
    if model.full_attention and config.max_length is None:
        max_length = min(max_length, _DEFAULT_CANVAS)
    if max_length > model.max_position_embeddings:
        raise ValueError(
            f"max_length ({max_length}) exceeds the model's max_position_embeddings "
            f"({model.max_position_embeddings})"
        )
    problem = problem_of(model, params.dtype, shards, config.page_size)
    backend, reason = choose_backend(config.backend, device, problem)
    on_cpu = device.platform == "cpu"
    slow = backend == "xla" and config.backend == "auto" and not on_cpu
    logger.log(logging.WARNING if slow else logging.INFO, "%s backend: %s", backend, reason)

    # Padding costs a tiny model nothing, and every bucket costs a compilation.
    smallest_bucket = min(max(next_power_of_two(2**26 // count_weights(model) + 1), 8), 128)
    if not on_cpu:  # A pass over these takes no longer than one over fewer.
        smallest_bucket = max(smallest_bucket, 16)
    tiny = smallest_bucket >= 32
    if model.experts:  # They skip the padding, and take long to compile.
        smallest_bucket = max(smallest_bucket, 32)
    max_step_tokens = config.max_step_tokens or (512 if on_cpu else GPU_STEP_TOKENS)
    speculation_tokens = config.speculation_tokens or (512 if tiny else 64 if on_cpu else 256)
    limits = Limits(
        max_sequences=config.max_sequences or default_max_sequences(device),
        max_length=max_length,
        max_step_tokens=max_step_tokens,
        page_size=config.page_size,
        num_pages=config.num_pages or 2**31,
        prefix_cache=config.prefix_cache,
        backend=backend,
        backend_reason=reason,
        smallest_bucket=smallest_bucket,
        free_tokens=smallest_bucket if on_cpu else SMALL_PASS,
        speculation_tokens=min(speculation_tokens, max_step_tokens, DRAW_ROWS),
        fewest_guessers=8 if tiny else 1,
        longest_span=MAX_BLOCK_LENGTH + (max_length if model.full_attention else 0),
        usual_block_length=model.block_length or 1,
        placement=placement,
    )
    num_pages = _count_pages(params, config, limits, wanted_pages)
    if placement.spans_hosts:
        num_pages = min(hosts.gather(num_pages))
    return dataclasses.replace(limits, num_pages=num_pages)


def limits_for_work(params: Params, config: EngineConfig, samples: int, slots: int) -> Limits:
    """`config`, with its gaps filled for `samples` that take up to `slots` of the cache each."""
    placement = placement_of(params)
    each = next_power_of_two(-(-samples // placement.shards.data))
    sequences = config.max_sequences or min(each, default_max_sequences(placement.device))
    length = min(next_power_of_two(slots + 1), params.config.max_position_embeddings)
    config = dataclasses.replace(
        config, max_sequences=sequences, max_length=config.max_length or length
    )
    return resolve_limits(
        params, config, sequences * next_power_of_two(-(-slots // config.page_size))
    )


def problem_of(model: ModelConfig, dtype: np.dtype, shards: Shards, page_size: int) -> Problem:
    expert_shape: tuple[int, ...] = ()
    if model.experts:
        expert_shape = (model.experts.moe_intermediate_size // shards.tensor, model.hidden_size)
    group_size = model.group_size // shards.kv_copy
    return Problem(dtype, model.head_dim, group_size, page_size, expert_shape)


def _count_pages(
    params: Params, config: EngineConfig, limits: Limits, wanted_pages: int | None
) -> int:
    device, shards = limits.placement.device, limits.placement.shards
    values = params.config.cache_values_per_token * shards.kv_copy // shards.tensor
    page_bytes = config.page_size * values * params.dtype.itemsize
    working = _working_bytes(params, limits)
    if config.num_pages is not None:
        what, needed = f"a cache of {config.num_pages:,} pages", config.num_pages * page_bytes
        memory.require_room(what, needed + working, device, "Lower num_pages or max_step_tokens")
        return config.num_pages
    advice = "Lower max_step_tokens, or free memory with jetjax.release()"
    memory.require_room("a step and a page of cache", working + page_bytes, device, advice)
    room = memory.free_bytes(device) - working
    if config.memory_fraction is not None or device.platform != "cpu":
        room = int(room * (config.memory_fraction or _DEFAULT_MEMORY_FRACTION))
    else:
        room = room // 2 if wanted_pages else min(room // 2, _CPU_CACHE_BYTES)
    useful = wanted_pages or limits.max_sequences * limits.table_width
    return max(min(useful, room // page_bytes), 1)


def _working_bytes(params: Params, limits: Limits) -> int:
    """A generous bound on a step's activations and logits."""
    model = params.config
    per_token = model.activations_per_token * params.dtype.itemsize
    return limits.step_capacity * per_token + 3 * DRAW_ROWS * model.vocab_size * 4
