"""Completions as padded arrays that describe every block state in which a token was written."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jetjax.decoding.policies import CACHES, WHOLE_CANVAS, first_block_start, from_zero, on_grid
from jetjax.decoding.tracing import logit_temperatures
from jetjax.engine.programs.buckets import next_power_of_two
from jetjax.outputs import Completion, list_completions

NEVER = 2**31 - 1  # The step of what no step reveals.
# Arrays that are left out where all are 0, each with the one that decides.
_OPTIONAL = {name: name for name in ("given", "edits", "cfg_scale", "logit_temperature")}
_OPTIONAL |= {"bias_ids": "bias_values", "bias_values": "bias_values"}
_OPTIONAL |= {"count_penalties": "count_penalties", "narrowed": "narrowed"}


@struct.dataclass
class ReplayBatch:
    """A pytree with one row for each completion, whose other axes are padded to bucketed sizes."""

    mask: Bool[ArrayLike, "batch new"]  # True for each of a completion's `token_ids`.
    logprobs: Float[ArrayLike, "batch new"]  # The rollout's own, and 0 outside the mask.
    tokens: Int[ArrayLike, "batch length"]  # The prompt, the completion and its cut-off rest.
    revealed_at: Int[ArrayLike, "batch length"]  # The step, and 0 in the prompt.
    state_start: Int[ArrayLike, "batch states"]  # A state is a block as one step found it.
    state_step: Int[ArrayLike, "batch states"]
    state_of_token: Int[ArrayLike, "batch new"]
    prompt_length: Int[ArrayLike, "batch"]
    block_length: Int[ArrayLike, "batch"]
    temperature: Float[ArrayLike, "batch"]
    repetition_penalty: Float[ArrayLike, "batch"]
    longest_block: int = struct.field(pytree_node=False)
    canvas_end: Int[ArrayLike, "batch"] | None = None
    cache: Int[ArrayLike, "batch"] | None = None  # An index into CACHES.
    any_cache: bool = struct.field(pytree_node=False, default=True)
    off_grid: bool = struct.field(pytree_node=False, default=False)
    forced: Bool[ArrayLike, "batch new"] | None = None  # `replay` gives 0 there.
    # Each of the rest is None unless some completion needs it.
    given: Bool[ArrayLike, "batch length"] | None = None  # By a template.
    # Removed tokens: the position, the id, the step that wrote it and the last that saw it.
    edits: Int[ArrayLike, "batch edits 4"] | None = None
    cfg_scale: Float[ArrayLike, "batch"] | None = None
    logit_temperature: Float[ArrayLike, "batch new"] | None = None
    bias_ids: Int[ArrayLike, "batch biases"] | None = None
    bias_values: Float[ArrayLike, "batch biases"] | None = None
    count_penalties: Float[ArrayLike, "batch 2"] | None = None  # For presence and frequency.
    # Under `sub_block`: the step whose keys each state saw, and the start and end of what it ran.
    narrowed: Int[ArrayLike, "batch states 3"] | None = None

    @classmethod
    def from_completions(
        cls, completions: Iterable[Completion], *, at_least: Self | None = None
    ) -> Self:
        """With an earlier batch as `at_least`, no padded axis is shorter than it was there."""
        if at_least is not None and not isinstance(at_least, ReplayBatch):
            raise ValueError(f"at_least must be an earlier ReplayBatch, not {at_least!r:.80}")
        listed = list_completions(completions)
        rows, caches = [*map(_row, listed)], {completion.config.cache for completion in listed}
        if not rows:
            raise ValueError("a ReplayBatch needs at least one completion")
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        arrays = {name: _stack(name, column, at_least) for name, column in columns.items()}
        unused = [
            name
            for name, deciding in _OPTIONAL.items()
            if not arrays[deciding].any() and getattr(at_least, name, None) is None
        ]
        longest = max(*columns["block_length"], at_least.longest_block if at_least else 1)
        return cls(
            **{name: array for name, array in arrays.items() if name not in unused},
            longest_block=int(longest),
            any_cache=caches != {"none"} or bool(at_least and at_least.any_cache),
            off_grid=not all(map(on_grid, caches)) or bool(at_least and at_least.off_grid),
        )


def pick(array: Array, index: Int[Array, "batch ..."]) -> Array:
    """Each row of `array` at its own indices."""
    return jax.vmap(lambda row, own: row.take(own, axis=0, mode="clip"))(array, index)


def _row(completion: Completion) -> dict[str, Any]:
    config, start = completion.config, len(completion.prompt_token_ids)
    block_length, kept = config.block_length or 1, len(completion.token_ids)
    tokens = completion.prompt_token_ids + completion.token_ids + completion.cut_token_ids
    revealed_at = [0] * start + completion.steps + completion.cut_steps
    origin = first_block_start(start, block_length, grid=from_zero(config.cache))
    forced = completion.forced or [False] * kept
    # The last block's rest may stay masked. That shows among the cut tokens as step 0.
    revealed_at[start + kept :] = [step or NEVER for step in completion.cut_steps]
    stopped_early = config.sub_block_length and completion.finish_reason == "stop"
    if config.grammar is not None or completion.holes or stopped_early:
        rest = (origin - len(tokens)) % block_length
        tokens, revealed_at = tokens + [0] * rest, revealed_at + [NEVER] * rest
    if (
        not kept == len(completion.steps) == len(completion.logprobs) == len(forced)
        or len(revealed_at) != len(tokens)
        or (kept and (len(tokens) - origin) % block_length)
    ):
        raise ValueError(
            f"the completion of prompt {completion.prompt_index} is not as generate returned it: "
            "its tokens, steps and log-probabilities must match in length, and end with a block"
        )
    canvas_end = len(tokens)
    if config.cache in WHOLE_CANVAS and (new := config.max_tokens):
        canvas_end = max(start + new + -new % block_length, canvas_end)
    unreached = canvas_end - len(tokens)
    # Steps are counted across blocks, so each names one state.
    steps, first, state = np.unique(completion.steps, return_index=True, return_inverse=True)
    starts = start + first - (start + first - origin) % block_length
    given, bias = np.zeros(canvas_end, bool), config.logit_bias or {}
    given[start : start + kept] = forced if completion.holes else False
    edits = [(start + e.index, e.token_id, e.step, e.removed_at) for e in completion.edits]
    return {
        "mask": np.ones(kept, bool),
        "forced": np.array(forced, bool),
        "logprobs": np.array(completion.logprobs, np.float32),
        "tokens": np.array(tokens + [0] * unreached, np.int32),
        "revealed_at": np.array(revealed_at + [NEVER] * unreached, np.int32),
        "state_start": starts.astype(np.int32),
        "state_step": steps.astype(np.int32),
        "state_of_token": state.astype(np.int32),
        "prompt_length": np.int32(start),
        "block_length": np.int32(block_length),
        "temperature": np.float32(config.temperature),
        "repetition_penalty": np.float32(config.repetition_penalty),
        "canvas_end": np.int32(canvas_end),
        "cache": np.int32(CACHES.index(config.cache or "block")),
        "given": given,
        "narrowed": _narrowed(completion, revealed_at, steps, starts),
        "edits": np.array(edits, np.int32).reshape(-1, 4),
        "cfg_scale": np.float32(config.cfg_scale),
        "logit_temperature": _logit_temperatures(completion, start - origin),
        "bias_ids": np.array(list(bias), np.int32),
        "bias_values": np.array(list(bias.values()), np.float32),
        "count_penalties": np.array([config.presence_penalty, config.frequency_penalty], "f4"),
    }


def _narrowed(
    completion: Completion,
    revealed_at: Sequence[int],
    steps: Int[np.ndarray, "states"],
    starts: Int[np.ndarray, "states"],
) -> Int[np.ndarray, "states 3"]:
    """All 0 for a state that ran its whole block. `step/advance.py` has the rule."""
    config, table = completion.config, np.zeros((len(steps), 3), np.int32)
    if config.cache != "sub_block":
        return table
    length, size = config.block_length or 1, config.sub_block_length or 1
    for row, step, start in zip(table, steps.tolist(), starts.tolist(), strict=True):
        before, block = max(revealed_at[:start], default=0), revealed_at[start : start + length]
        first = next(place for place, at in enumerate(block) if at >= step) // size * size
        kept = max(block[first], before + 1 + (start >= len(completion.prompt_token_ids)))
        if kept < step < before + (config.denoising_steps or length):
            row[:] = kept, start + first, start + min(first + size, length)
    return table


def _logit_temperatures(completion: Completion, offset: int) -> Float[np.ndarray, "new"]:
    """The sampler's in the step that wrote each token, or 0 if it has none."""
    config, count = completion.config, len(completion.token_ids)
    if (table := logit_temperatures(config.sampler, config.denoising_steps or 1)) is None:
        return np.zeros(count, np.float32)
    block = (offset + np.arange(count)) // (config.block_length or 1)
    before = np.cumsum([0, *completion.block_steps])[block]
    return table[np.clip(np.array(completion.steps, int) - before - 1, 0, len(table) - 1)]


def _stack(name: str, column: Sequence[Any], at_least: ReplayBatch | None) -> Any:
    if not column[0].ndim or name == "count_penalties":
        return np.stack(column)
    least = 8 if name in ("state_start", "state_step", "narrowed") else 16
    earlier = getattr(at_least, name, None)
    size = max(_bucket(max(map(len, column))), least if earlier is None else earlier.shape[1])
    shape, fill = (len(column), size, *column[0].shape[1:]), NEVER * (name == "revealed_at")
    padded = np.full(shape, fill, column[0].dtype)
    for row, own in zip(padded, column, strict=True):
        row[: len(own)] = own
    return padded


def _bucket(count: int) -> int:
    """A power of two. Where padding costs real time, also half as much again as one."""
    size = next_power_of_two(count)
    return size * 3 // 4 if size > 256 and count <= size * 3 // 4 else size
