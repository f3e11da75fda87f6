"""The device's copy of the slots, the buffers that programs hand on, and the host's edits."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32, UInt32

from jetjax.engine.fields import Column, SlotFields, as_float
from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.engine.slots import DeviceArray
from jetjax.model.config import ModelConfig
from jetjax.model.gemma_config import longest_canvas
from jetjax.model.sharding import put
from jetjax.model.shards import Shards
from jetjax.runtime.buckets import MAX_LOGIT_ROWS
from jetjax.runtime.program import program
from jetjax.sampling.outcome import MASKED
from pallas_kernels.remask import Allowed, RowSettings, Samples

_MOST_BRANCHES = 32

type Hidden = Float[Array, "capacity hidden"]
# For each row, `Samples` and then the current token's probability. Float32 holds token ids exactly.
type SampleTable = Float[Array, "_fields _rows"]
type RowTable = Int32[Array, "_rows columns"]  # The columns of `LogitRows`.
type PageTable = Int32[Array, "slots width"]
# Each slot's first row of logits in a pass, and its number of speculative tokens.
type SlotRows = Int32[Array, "2 slots"]


class DeviceSlots(NamedTuple):
    """The running sequences on the device, one in each slot.

    Every device holds all slots, so that each host can read a step's whole report.

    A causal model's speculative tokens are drafts, which continue from its next token. A diffusion
    model's are *branches*: other states of the current block, stored one after another. A branch
    whose step is 0 holds the masks of the next block, and continues the finished branch before it.
    """

    fields: Int32[Array, "fields slots"]
    tokens: Int32[Array, "slots length"]  # Valid up to the end of the current block.
    template: Int32[Array, "slots length"]  # A template's tokens, or a sampler's initial noise.
    speculative_tokens: Int32[Array, "slots speculative"]
    branch_steps: Int32[Array, "slots branches"]  # The step at which each branch would be reached.
    # For DiffusionGemma: the last step's expected embedding at each position of the block.
    conditioning: Float[Array, "slots canvas hidden"] | None = None

    def of(self, slot: Int32[Array, "*n"]) -> SlotFields:
        return SlotFields(*self.fields[:, slot])

    def given(self, slot: Int32[Array, "*#n"], position: Int32[Array, "*n"]) -> Int32[Array, "*n"]:
        """What a position past the prompt starts as: a template's token, or MASKED."""
        own = self.of(slot)
        inside = (position >= own.prompt_length) & (position < own.template_end)
        return jnp.where(inside, self.template[slot, position], MASKED)

    def in_next_block(self, slot: Int32[Array, "*n"], branch: Array) -> Bool[Array, "*n"]:
        """Whether each branch lies in the block after its slot's. Branches count from 1."""
        own = self.of(slot)
        is_guess = (branch > 0) & (own.causal == 0) & (own.verifying == 0)
        return is_guess & (self.branch_steps[slot, branch - 1] == 0)


class LogitRows(NamedTuple):
    """A pass's rows of logits: each sampling slot's `block_rows`, then its speculative tokens.

    The defaults are those of padding.
    """

    row: Column = -1  # The row's index in the `SampleTable`.
    source: Column = 0  # The token whose hidden state gives the logits.
    slot: Column = 0
    position: Column = 0
    temperature: Column = 0
    top_k: Column = 0
    top_p: Column = np.float32(1).view(np.int32)
    mask: Column = -1  # Its vocabulary mask: a row of `DeviceState.allowed`.
    key_high: Column = 0
    key_low: Column = 0
    seen_from: Column = 0  # The range of speculative tokens that its penalties count.
    seen_to: Column = 0

    @staticmethod
    def settings(table: RowTable) -> RowSettings:
        rows, key = LogitRows(*table.T), LogitRows._fields.index("key_high")
        temperature, top_p = as_float(rows.temperature), as_float(rows.top_p)
        keys = table[:, key : key + 2].view(np.uint32)
        return RowSettings(temperature, rows.top_k, top_p, rows.mask, keys)


def no_stop_mask(slot: Any) -> Any:
    """The vocabulary mask that bans a slot's stop tokens. Mask 0 is the model's own."""
    return 1 + 2 * slot


def own_mask(slot: Any) -> Any:
    """The vocabulary mask for a slot's `allowed_token_ids`, or for its grammar's frontier."""
    return 2 + 2 * slot


def first_spare_mask(config: ResolvedConfig) -> int:
    """The first vocabulary mask after the slots' own.

    Each replica has `MAX_LOGIT_ROWS` such masks, for speculative tokens under a grammar.
    """
    return no_stop_mask(config.vocab_mask_slots)


class DeviceState:
    """An engine's buffers on the device, apart from the weights and the cache.

    Programs donate these and put their results in their place, so none of them ever moves. A buffer
    that moved would make XLA update the pass's CUDA graph, which takes milliseconds.
    """

    def __init__(self, model: ModelConfig, dtype: np.dtype, config: ResolvedConfig) -> None:
        def zeros(*shape: int, dtype: Any = np.int32, name: str = "") -> Any:
            return put(np.zeros(shape, dtype), config.placement.sharding(name))

        count, rows = config.num_slots, config.replicas * config.step_capacity
        self.slots = DeviceSlots(
            fields=zeros(len(SlotFields._fields), count),
            tokens=zeros(count, config.slot_length),
            template=zeros(count, config.slot_length),
            speculative_tokens=zeros(count, MAX_LOGIT_ROWS),
            branch_steps=zeros(count, _MOST_BRANCHES),
        )
        width = config.table_width
        if model.gemma:  # The sliding layers' pages follow the others' in each row of the table.
            shape, width = (count, longest_canvas(model.block_length), model.hidden_size), 2 * width
            self.slots = self.slots._replace(conditioning=zeros(*shape, dtype=dtype))
        self.page_table: Int32[Array, "slots width"] = zeros(count, width)
        self.hidden: Hidden = zeros(rows, model.hidden_size, dtype=dtype, name="hidden")
        self.rows: RowTable = zeros(rows, len(LogitRows._fields), name="rows")
        self.slot_rows: SlotRows = zeros(2, count)
        self.samples: SampleTable = zeros(len(Samples._fields) + 1, rows, dtype=np.float32)

        masks = first_spare_mask(config) + config.replicas * MAX_LOGIT_ROWS
        allowed = np.zeros((masks, model.vocab_size), np.int8)
        allowed[0] = model.drawable_ids()
        self.allowed: Allowed = put(allowed, config.placement.sharding("allowed"))


@program("", "", "", donate=(0, 1))
def edit(
    _: Shards, slots: DeviceSlots, page_table: PageTable, edits: Int32[Array, "4 edits"]
) -> tuple[DeviceSlots, PageTable]:
    """Applies the slot table's edits, each of which sets one value. Padding names no array."""
    array, slot, column, value = edits

    def slot_in(own: DeviceArray) -> Int32[Array, "edits"]:
        return jnp.where(array == own.value, slot, len(page_table))

    fields = slots.fields.at[column, slot_in(DeviceArray.FIELDS)].set(value, mode="drop")
    tokens = slots.tokens.at[slot_in(DeviceArray.TOKENS), column].set(value, mode="drop")
    template = slots.template.at[slot_in(DeviceArray.TEMPLATE), column].set(value, mode="drop")
    drafting = slot_in(DeviceArray.SPECULATIVE_TOKENS)
    speculative = slots.speculative_tokens.at[drafting, column].set(value, mode="drop")
    paged = jnp.minimum(slot_in(DeviceArray.PAGES), slot_in(DeviceArray.SLIDING_PAGES))
    slots = slots._replace(
        fields=fields, tokens=tokens, template=template, speculative_tokens=speculative
    )
    return slots, page_table.at[paged, column].set(value, mode="drop")


@program("allowed", "", "", gives="allowed", donate=(0,))
def write_allowed(
    shards: Shards, allowed: Allowed, rows: Int32[Array, "rows"], bits: UInt32[Array, "rows words"]
) -> Allowed:
    """Sets vocabulary masks from a bit for each token id, within mask 0. A row of -1 is padding."""
    token = shards.index("tensor") * allowed.shape[1] + jnp.arange(allowed.shape[1])
    own = (bits[:, token // 32] >> token[None].astype(jnp.uint32) % 32) & 1 == 1
    return allowed.at[rows].set(allowed[:1] * own, mode="drop", wrap_negative_indices=False)


@program("rows", "", gives="rows", donate=(0,))
def assign_masks(shards: Shards, table: RowTable, pairs: Int32[Array, "2 pairs"]) -> RowTable:
    """Sets which vocabulary mask each of these rows of logits uses. A row of -1 is padding."""
    row, column = pairs[0] - shards.index("data") * len(table), LogitRows._fields.index("mask")
    return table.at[row, column].set(pairs[1], mode="drop", wrap_negative_indices=False)
