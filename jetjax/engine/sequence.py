"""`Sequence`: one sample of a request. A request with `n=4` runs as four sequences."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jetjax.engine.request import ProcessedRequest
from jetjax.sampling.outcome import MASKED


@dataclasses.dataclass
class History:
    """What hooks record beside a sequence's tokens, for the fields of its `Completion`."""

    # By position and the step that removed it: the `TOKEN_RECORD` that a sampler revised.
    removed: dict[tuple[int, int], Any] = dataclasses.field(default_factory=dict)
    # By a block's start: its last step.
    block_ends: dict[int, int] = dataclasses.field(default_factory=dict)
    # By position: token ids with their log-probabilities.
    top_logprobs: dict[int, list[tuple[int, float]]] = dataclasses.field(default_factory=dict)
    # By position and step within the block: the top token, its probability, and the entropy.
    trace: dict[tuple[int, int], list[float]] = dataclasses.field(default_factory=dict)
    # By step, counted from 0 over all blocks: the sampler's `Decision.record`.
    sampler_records: dict[int, Any] = dataclasses.field(default_factory=dict)

    def forget_from(self, block_start: int) -> None:
        """Drops the records of the block at `block_start`, whose steps will be repeated."""
        self.block_ends = {at: end for at, end in self.block_ends.items() if at < block_start}
        self.removed = {key: old for key, old in self.removed.items() if key[0] < block_start}
        self.trace = {key: row for key, row in self.trace.items() if key[0] < block_start}


class Sequence:
    """The identity of a sample, and the facts about it that follow from its request.

    Its tokens and progress are not here. The `SlotTable` owns those, the `PageAllocator` owns its
    pages, and the `OutputProcessor` owns what its caller has been told. Hooks keep their state
    here, in `hook_states` and `history`, so that it is freed with the sequence.
    """

    def __init__(self, request: ProcessedRequest, sample_index: int) -> None:
        self.request = request
        self.sample_index = sample_index
        self.prompt_length = len(request.prompt)
        self.block_length = request.block_length
        self.canvas_end = request.canvas_end  # Where its last block ends.
        self.cache_mode = request.cache_mode
        self.guided = request.guided
        # Prefill can be cut at multiples of this, since a block's tokens attend to each other.
        self.granularity = 1 if self.cache_mode.encodes else self.block_length

        self.replica = 0  # The scheduler sets this and the next.
        self.prefix_hit_tokens: int | None = None  # Found in the cache at its first admission.
        self.page_keys: list[bytes] = []  # The allocator's memo of its prefix hashes.
        self.hook_states: dict[type, Any] = {}  # The state of each hook that applies to it.

    @functools.cached_property
    def history(self) -> History:
        return History()

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end it wherever they appear.

        Under a grammar, only the grammar can tell a stop from text. A template runs to its end.
        """
        request = self.request
        return frozenset() if request.grammar or request.holes else request.stop_ids

    @property
    def repeats_block(self) -> bool:
        """Whether it must start its current block again after a preemption.

        A sampler's state and self-conditioning are lost with the slot. A cache mode that narrows
        reads keys of earlier steps, which are lost with the pages. So is a draft.
        """
        sampler, mode = self.request.sampler.traced, self.cache_mode
        return sampler.keeps_state or sampler.conditions or mode.narrows or mode.self_draft

    def initial_masks(self, block_start: int) -> int:
        """How many positions of a block are masked before its first step."""
        first = max(block_start - self.prompt_length, 0)
        end = max(block_start + self.block_length - self.prompt_length, 0)
        return end - first - int(np.count_nonzero(self.request.template[first:end] != MASKED))

    def round_down(self, position: int) -> int:
        """The last place up to `position` where prefill can be cut. It may be negative."""
        return position - (position - self.canvas_end) % self.granularity
