"""`ResolvedConfig`: an `EngineConfig` with nothing left open, and the sizes that follow from it."""

import dataclasses
import math
from typing import Any

from jetjax.model.gemma_config import longest_canvas
from jetjax.model.sharding import Placement
from jetjax.runtime.buckets import MAX_LOGIT_ROWS, Buckets, coarse_buckets
from pallas_kernels.backends import Backends

DEFAULT_CANVAS = 8192  # Under full attention a step needs room for the longest sequence, whole.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResolvedConfig:
    """Sequences, tokens and pages are counted for each replica. `sizing.resolve` makes one."""

    max_sequences: int
    slots_per_replica: int
    max_length: int
    longest_slot: int  # The tokens that a slot must hold, if the cache is large enough for them.
    max_step_tokens: int
    page_size: int
    num_pages: int
    prefix_cache: bool
    backends: Backends
    backend_reason: str
    buckets: Buckets
    speculation_tokens: int  # Drafts and guesses fill a pass up to this size.
    longest_span: int  # The most tokens that attend to each other, and so must share a pass.
    usual_block_length: int
    placement: Placement
    max_logit_rows: int = MAX_LOGIT_ROWS  # Rows of logits that exist at once.
    float8_cache: bool = False
    sliding_window: int = 0  # 0 if the model has no sliding layers.
    pads_blocks: bool = False  # See `TracedSampler.width`.
    compiles_slowly: bool = False  # Whether a bucket takes longer to compile than to pad up.
    batch_invariant: bool = False  # Whether a token's result is the same in every bucket.
    pass_overhead: int = 0  # What reading the weights costs a pass, as tokens.
    bucket_for_one_sequence: bool = False  # Whether one sequence gets the smallest bucket at once.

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
        held = max(self.cache_positions + 1, DEFAULT_CANVAS)
        return min(self.longest_slot, held)

    @property
    def table_width(self) -> int:
        """The width of the page table: the pages of the longest sequence."""
        return min(-(-self.slot_length // self.page_size), self.num_pages)

    @property
    def sliding_pages(self) -> int:
        """The sliding layers' pool: a window and two blocks for each sequence, plus one pass."""
        each = -(-(self.sliding_window + 2 * self.usual_block_length) // self.page_size) + 2
        longest_pass = max(self.max_step_tokens, 2 * longest_canvas(self.usual_block_length))
        for_pass = math.ceil(longest_pass / self.page_size)
        return min(self.max_sequences * each + for_pass, self.num_pages)

    @property
    def vocab_mask_slots(self) -> int:
        """How many slots have vocabulary masks. It is rounded up, so engines share programs."""
        return max(self.num_slots, default_max_sequences(self.placement.device))

    @property
    def step_capacity(self) -> int:
        """The padded size of the largest pass, rounded up to a multiple of `MAX_LOGIT_ROWS`."""
        largest = self.buckets.size(max(self.max_step_tokens, self.longest_span))
        return largest + -largest % MAX_LOGIT_ROWS

    @property
    def compiles_ahead(self) -> bool:
        """Whether compiling is slow here, and the host has cores to spare for it."""
        return self.compiles_slowly and not self.placement.spans_hosts

    @property
    def compiles_while_running(self) -> bool:
        """Whether other threads may compile during a step, which rules out collectives."""
        mesh = self.placement.mesh
        return self.compiles_ahead and (mesh is None or mesh.size == 1)

    @property
    def any_bucket_serves(self) -> bool:
        """Whether the choice of a bucket may depend on which ones have been compiled so far."""
        return self.compiles_while_running and self.batch_invariant

    @property
    def memory_advice(self) -> str:
        return (
            "In the engine's settings (EngineConfig or --engine), "
            f"lower max_step_tokens (now {self.max_step_tokens:,}) or "
            f"max_sequences (now {self.max_sequences:,}), or shrink the cache with memory_fraction "
            f"or num_pages (now {self.num_pages:,})"
        )

    def max_branches(self, size: int) -> int:
        """How many speculative branches a pass of this bucket can hold in each replica.

        Attention needs a tile for each, and an unused tile costs time. A branch has at least two
        tokens, and only a pass of up to `speculation_tokens`, padded to its bucket, has any.
        """
        largest = coarse_buckets(self.speculation_tokens)[-1]
        return self.speculation_tokens // 2 if size <= largest else 0

    def lookahead_batches(self, block_length: int) -> tuple[int, int]:
        """The two numbers of sequences in a replica that `Lookahead`'s programs are compiled for.

        The first serves a sequence alone, and the second as many as can each have a branch.
        """
        most = max(min(self.speculation_tokens // (3 * block_length), self.slots_per_replica), 1)
        return min(8 if self.buckets.tiny_model else 1, most), most

    def max_blocks(self, block_length: int) -> int:
        """How many sequences with such blocks can sample in one pass, over all replicas.

        Where blocks are padded, a real block is longer than half of `block_length`.
        """
        shortest = block_length // 2 + 1 if self.pads_blocks else block_length
        return self.replicas * min(self.slots_per_replica, self.step_capacity // shortest)


def default_max_sequences(device: Any) -> int:
    return 64 if device.platform == "cpu" else 256
