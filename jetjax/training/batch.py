"""`ReplayBatch`: completions as padded arrays that describe the state behind every token.

A *state* is a block as one step found it. Each completion first becomes a row of unpadded arrays,
which the batch then stacks.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from flax import struct
from jaxtyping import ArrayLike, Bool, Float, Int

from jetjax import checks
from jetjax.config import GenerationConfig
from jetjax.outputs import Completion, Edit, list_completions
from jetjax.runtime.buckets import next_power_of_two
from jetjax.sampling.cache_modes import (
    CACHES,
    WHOLE_CANVAS,
    first_block_start,
    from_zero,
    on_grid,
    replayable,
    runs_sub_block,
    sub_block_range,
)
from jetjax.sampling.speculation import SelfDraft
from jetjax.sampling.tracing import logit_temperatures

# These arrays become None if they change nothing. Each maps to the array whose values decide that.
_OPTIONAL = {name: name for name in ("given", "edits", "cfg_scale", "logit_temperature")}
_OPTIONAL |= {"bias_ids": "bias_values", "bias_values": "bias_values"}
_OPTIONAL |= {name: name for name in ("count_penalties", "narrowed", "repetition_penalty")}
_MAX_NUMBER = 2**24  # The largest step number or token id.
_NEVER = 2**31 - 1  # The `revealed_at` of a position that stays masked.
_DISORDER = (
    "describe no possible decoding: with a block length of {}, each block's steps must come after "
    "those of the block before it"
)

# The settings that affect a token's log-probability.
_SETTINGS = (
    *("block_length", "sub_block_length", "denoising_steps", "max_tokens", "cache", "cfg_scale"),
    *("temperature", "logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_LISTS = ("prompt_token_ids", "forced", "block_steps")
_RESULTS = ("sample_index", "text", "finish_reason", "forward_passes", "token_ids", "logprobs")

type Steps = Int[np.ndarray, "_"]  # One number for each token, from the left.
type Row = dict[str, Any]  # Keyed by the names of `ReplayBatch`'s fields.


@struct.dataclass
class ReplayBatch:
    """A pytree with one row for each completion, whose other axes are padded to bucketed sizes.

    Under `vmap` it is a single row, without the batch axis.
    """

    mask: Bool[ArrayLike, "*batch new"]  # True for each of a completion's `token_ids`.
    logprobs: Float[ArrayLike, "*batch new"]  # From generation, and 0 outside the mask.
    tokens: Int[ArrayLike, "*batch length"]  # The prompt, the completion and its cut-off rest.
    revealed_at: Int[ArrayLike, "*batch length"]  # The step that wrote it, or 0 if given.
    state_start: Int[ArrayLike, "*batch states"]  # Where each state's block starts.
    state_step: Int[ArrayLike, "*batch states"]
    state_of_token: Int[ArrayLike, "*batch new"]
    prompt_length: Int[ArrayLike, "*batch"]
    block_length: Int[ArrayLike, "*batch"]
    temperature: Float[ArrayLike, "*batch"]
    repetition_penalty: Float[ArrayLike, "*batch"] | None
    longest_block: int = struct.field(pytree_node=False)
    canvas_end: Int[ArrayLike, "*batch"] | None = None
    cache: Int[ArrayLike, "*batch"] | None = None  # An index into CACHES.
    any_cache: bool = struct.field(pytree_node=False, default=True)
    off_grid: bool = struct.field(pytree_node=False, default=False)
    forced: Bool[ArrayLike, "*batch new"] | None = None  # `replay` gives 0 there.
    # Each field from here to `narrowed` is None unless some completion needs it.
    given: Bool[ArrayLike, "*batch length"] | None = None  # True for a template's tokens.
    # For each removed token: its position, its id, the step that wrote it and the last that saw it.
    edits: Int[ArrayLike, "*batch edits 4"] | None = None
    cfg_scale: Float[ArrayLike, "*batch"] | None = None
    logit_temperature: Float[ArrayLike, "*batch new"] | None = None
    bias_ids: Int[ArrayLike, "*batch biases"] | None = None
    bias_values: Float[ArrayLike, "*batch biases"] | None = None
    count_penalties: Float[ArrayLike, "*batch 2"] | None = None  # For presence and frequency.
    # Under "sub_block": the last whole step before each state, and the range that the state ran.
    narrowed: Int[ArrayLike, "*batch states 3"] | None = None
    # These two are never None.
    positions: Int[ArrayLike, "*batch new"] | None = None  # Where each result is in `tokens`.
    first_block: Int[ArrayLike, "*batch"] | None = None  # The start of the first generated block.

    @classmethod
    def from_completions(
        cls,
        completions: Iterable[Completion],
        *,
        at_least: Self | None = None,
        merge_steps: int = 1,
    ) -> Self:
        """Pads completions into a batch.

        Args:
            completions: What `generate` returned.
            at_least: An earlier batch. No padded axis will be shorter than in that one, so the
                shapes soon stop changing and a jitted step stops compiling.
            merge_steps: Treats every k steps of a block as one step, in the state that the first of
                them saw. This is TraceRL's shrinking.
        """
        count = checks.whole_number("merge_steps", merge_steps, 1, _MAX_NUMBER)
        listed = [_merge_steps(_as_verified(each), count) for each in list_completions(completions)]
        caches = {completion.config.cache for completion in listed}
        rows = list(map(_row_of_completion, listed))
        return cls._of(rows, at_least, caches != {"none"}, not all(map(on_grid, caches)))

    @classmethod
    def from_records(
        cls,
        records: Iterable[Mapping[str, Any]],
        *,
        at_least: Self | None = None,
        merge_steps: int = 1,
    ) -> Self:
        """Like `from_completions`, from the parsed lines of a job that ran with `--for-replay`."""
        completions = map(_completion_of, records)
        return cls.from_completions(completions, at_least=at_least, merge_steps=merge_steps)

    @classmethod
    def from_tokens(
        cls,
        token_ids: Iterable[Any],
        steps: Iterable[Any],
        *,
        block_length: int,
        temperature: float = 1.0,
        cache: str | None = None,
        at_least: Self | None = None,
    ) -> Self:
        """Builds a batch from rows of tokens and the step that wrote each, or 0 for a given one.

        Each row's results are those of its generated tokens, from the left. Without `cache`, a step
        sees what `logits` would on the row, with a mask for each token that was yet to come.
        """
        length = checks.whole_number("block_length", block_length, 1, _MAX_NUMBER)
        temperature = checks.real_number("temperature", temperature, 0)
        if cache is not None:
            modes = [name for name in CACHES if replayable(name) and name != "sub_block"]
            checks.one_of("cache", cache, modes)
        ids, written = _integer_rows("token_ids", token_ids), _integer_rows("steps", steps)
        if list(map(len, ids)) != list(map(len, written)):
            raise ValueError("steps must have a number for each of token_ids")
        if any(row[0] for row in written):
            raise ValueError("each row must start with a given token, whose step is 0")
        rows = [
            _row_of_tokens(f"row {index}", *row, length, temperature, cache)
            for index, row in enumerate(zip(ids, written, strict=True))
        ]
        off_grid = any((row["state_start"] % length).any() for row in rows)
        off_grid = off_grid if cache is None else not on_grid(cache)
        return cls._of(rows, at_least, cache not in (None, "none"), off_grid)

    @classmethod
    def _of(cls, rows: list[Row], at_least: Self | None, any_cache: bool, off_grid: bool) -> Self:
        if at_least is not None and not isinstance(at_least, ReplayBatch):
            raise ValueError(f"at_least must be an earlier ReplayBatch, not {at_least!r:.80}")
        if not rows:
            raise ValueError("a ReplayBatch needs at least one completion")
        arrays = {name: _stack(name, [row[name] for row in rows], at_least) for name in rows[0]}
        unused = [
            name
            for name, deciding in _OPTIONAL.items()
            if name not in arrays
            or (
                np.all(arrays[deciding] == int(name == "repetition_penalty"))
                and getattr(at_least, name, None) is None
            )
        ]
        arrays |= dict.fromkeys(unused)
        longest = max(*arrays["block_length"], at_least.longest_block if at_least else 1)
        return cls(
            **arrays,
            longest_block=int(longest),
            any_cache=any_cache or bool(at_least and at_least.any_cache),
            off_grid=off_grid or bool(at_least and at_least.off_grid),
        )


def _integer_rows(name: str, given: Any) -> list[Int[np.ndarray, "length"]]:
    rows = list(map(np.asarray, given if isinstance(given, Iterable) else [given]))
    for row in rows:
        if (
            row.ndim != 1
            or row.dtype.kind not in "iu"
            or not ((row >= 0) & (row <= _MAX_NUMBER)).all()
        ):
            raise ValueError(f"{name} must be rows of whole numbers from 0 up, and has {row!r:.80}")
        if not row.size:
            raise ValueError(f"{name} has an empty row")
    return [row.astype(int) for row in rows]


def _stack(name: str, column: Sequence[Any], at_least: ReplayBatch | None) -> Any:
    if not column[0].ndim or name == "count_penalties":
        return np.stack(column)
    least = 8 if name in ("state_start", "state_step", "narrowed") else 16
    earlier = getattr(at_least, name, None)
    size = max(_bucket(max(map(len, column))), least if earlier is None else earlier.shape[1])
    shape, fill = (len(column), size, *column[0].shape[1:]), _NEVER * (name == "revealed_at")
    padded = np.full(shape, fill, column[0].dtype)
    for row, own in zip(padded, column, strict=True):
        row[: len(own)] = own
    return padded


def _bucket(count: int) -> int:
    """Rounds up to a power of two or, above 256 where padding is costly, to 1.5 times one."""
    size = next_power_of_two(count)
    return size * 3 // 4 if size > 256 and count <= size * 3 // 4 else size


# One row of a batch.


def _as_verified(completion: Completion) -> Completion:
    """A completion of `SelfDraft` as the autoregressive one that it equals."""
    if not isinstance(completion.config.speculation, SelfDraft):
        return completion
    config = dataclasses.replace(
        completion.config, speculation=None, block_length=1, denoising_steps=1
    )
    count = len(completion.steps)
    return dataclasses.replace(
        completion,
        config=config,
        steps=list(range(1, count + 1)),
        block_steps=[1] * count,
        cut_token_ids=[],
        cut_steps=[],
    )


def _row_of_completion(completion: Completion) -> Row:
    config, start = completion.config, len(completion.prompt_token_ids)
    length, kept = config.block_length or 1, len(completion.token_ids)
    origin = first_block_start(start, length, grid=from_zero(config.cache))
    cut_tokens, cut_steps = _rest_of_last_block(completion)
    tokens = completion.prompt_token_ids + completion.token_ids + cut_tokens
    revealed_at = [0] * start + completion.steps + [step or _NEVER for step in cut_steps]
    forced = np.array(completion.forced or [False] * kept, bool)
    name = f"the completion of prompt {completion.prompt_index}"
    if not replayable(config.cache):
        raise ValueError(f"{name} has cache={config.cache!r}, whose steps replay cannot reproduce")
    if (
        not kept == len(completion.steps) == len(completion.logprobs) == len(forced)
        or len(revealed_at) != len(tokens)
        or (kept and (len(tokens) - origin) % length)
    ):
        raise ValueError(
            f"{name} is not as generate returned it: "
            "its tokens, steps and log-probabilities must match in length, and end with a block"
        )
    positions, steps = start + np.arange(kept), np.array(completion.steps, int)
    blocks = positions - (positions - origin) % length
    if (steps[~forced] < 1).any() or not _in_block_order(steps[~forced], blocks[~forced]):
        raise ValueError(f"the steps of {name} {_DISORDER.format(length)}. See merge_steps")

    if config.cache in WHOLE_CANVAS and (new := config.max_tokens):
        unreached = start + new + -new % length - len(tokens)
        tokens, revealed_at = tokens + [0] * unreached, revealed_at + [_NEVER] * unreached
    given, bias = np.zeros(len(tokens), bool), config.logit_bias or {}
    given[positions] = forced if completion.holes else False
    edits = [(start + e.index, e.token_id, e.step, e.removed_at) for e in completion.edits]
    row = _row(tokens, revealed_at, positions, blocks, forced)
    return row | {
        "logprobs": np.array(completion.logprobs, np.float32),
        "prompt_length": np.int32(start),
        "block_length": np.int32(length),
        "temperature": np.float32(config.temperature),
        "cache": np.int32(CACHES.index(config.cache or "block")),
        "repetition_penalty": np.float32(config.repetition_penalty),
        "given": given,
        "narrowed": _narrowed(completion, revealed_at, row["state_step"], row["state_start"]),
        "edits": np.array(edits, np.int32).reshape(-1, 4),
        "cfg_scale": np.float32(config.cfg_scale),
        "logit_temperature": _logit_temperatures(completion, start - origin),
        "bias_ids": np.array(list(bias), np.int32),
        "bias_values": np.array(list(bias.values()), np.float32),
        "count_penalties": np.array([config.presence_penalty, config.frequency_penalty], "f4"),
    }


def _row_of_tokens(
    name: str, tokens: Steps, steps: Steps, length: int, temperature: float, cache: str | None
) -> Row:
    positions = np.flatnonzero(steps)
    counts_from_zero = None if cache is None else from_zero(cache)
    found = _fit_blocks(steps[positions], positions, length, counts_from_zero)
    if found is None:
        raise ValueError(f"the steps of {name} {_DISORDER.format(length)}")
    revealed_at = np.zeros(len(steps), int)
    revealed_at[positions], blocks = found
    return _row(tokens, revealed_at, positions, blocks, np.zeros(len(positions), bool)) | {
        "logprobs": np.zeros(len(positions), np.float32),
        "prompt_length": np.int32(positions.min(initial=len(steps))),
        "block_length": np.int32(length),
        "temperature": np.float32(temperature),
        "cache": np.int32(CACHES.index(cache or "none")),
        "given": steps == 0,
    }


def _rest_of_last_block(completion: Completion) -> tuple[list[int], list[int]]:
    """The last block's tokens and steps past the completion's end. A mask there has step 0."""
    config, start, masks = completion.config, len(completion.prompt_token_ids), 0
    stops_at_once = config.sub_block_length or config.cache == "anchored"  # Nemotron's is anchored.
    stopped_early = stops_at_once and completion.finish_reason == "stop"
    if config.grammar is not None or completion.holes or stopped_early:
        length = config.block_length or 1
        end = start + len(completion.token_ids) + len(completion.cut_token_ids)
        masks = (first_block_start(start, length, grid=from_zero(config.cache)) - end) % length
    return completion.cut_token_ids + [0] * masks, completion.cut_steps + [0] * masks


def _row(tokens: Any, revealed_at: Any, positions: Steps, blocks: Steps, forced: Any) -> Row:
    """One row of a `ReplayBatch`. `blocks` has the start of the block of each of `positions`."""
    steps, state = np.array(revealed_at, np.int32), np.zeros(len(positions), np.int32)
    # Steps are counted across blocks, so each names one state.
    state_step, first, state[~forced] = np.unique(
        steps[positions[~forced]], return_index=True, return_inverse=True
    )
    return {
        "mask": np.ones(len(positions), bool),
        "forced": forced,
        "positions": positions.astype(np.int32),
        "tokens": np.array(tokens, np.int32),
        "revealed_at": steps,
        "state_start": blocks[~forced][first].astype(np.int32),
        "state_step": state_step,
        "state_of_token": state,
        "first_block": np.int32(blocks[0] if len(blocks) else 0),
        "canvas_end": np.int32(len(tokens)),
    }


def _narrowed(
    completion: Completion,
    revealed_at: Sequence[int],
    steps: Int[np.ndarray, "states"],
    starts: Int[np.ndarray, "states"],
) -> Int[np.ndarray, "states 3"]:
    """`ReplayBatch.narrowed` for one completion. A state that ran its whole block has zeros."""
    config, table = completion.config, np.zeros((len(steps), 3), np.int32)
    if config.cache != "sub_block":
        return table
    length, size = config.block_length or 1, config.sub_block_length or 1
    for row, step, start in zip(table, steps.tolist(), starts.tolist(), strict=True):
        first_step = max(revealed_at[:start], default=0) + 1
        so_far = np.arange(first_step, step + 1)  # The block's steps, up to this one.
        first_mask = (np.array(revealed_at[start : start + length]) >= so_far[:, None]).argmax(1)
        narrowed = runs_sub_block(
            first_mask,
            size,
            step=so_far - first_step,
            last_step=(config.denoising_steps or length) - 1,
            after_prompt=start >= len(completion.prompt_token_ids),
        )
        if narrowed[-1]:
            run_start, run_end = sub_block_range(first_mask[-1], size, length)
            row[:] = so_far[~narrowed][-1], start + run_start, start + run_end
    return table


def _logit_temperatures(completion: Completion, offset: int) -> Float[np.ndarray, "new"]:
    """The sampler's logit temperature in the step that wrote each token, or 0 if it has none."""
    config, count = completion.config, len(completion.token_ids)
    if (table := logit_temperatures(config.sampler, config.denoising_steps or 1)) is None:
        return np.zeros(count, np.float32)
    block = (offset + np.arange(count)) // (config.block_length or 1)
    before = np.cumsum([0, *completion.block_steps])[block]
    return table[np.clip(np.array(completion.steps, int) - before - 1, 0, len(table) - 1)]


# Step numbers.


def _in_block_order(steps: Steps, blocks: Steps) -> bool:
    """Whether each block's steps all come after those of the blocks before it."""
    starts = np.flatnonzero(np.diff(blocks, prepend=blocks[:1] - 1))
    first, last = np.minimum.reduceat(steps, starts), np.maximum.reduceat(steps, starts)
    return bool((first[1:] > last[:-1]).all())


def _merge_steps(completion: Completion, count: int) -> Completion:
    """A completion with its steps merged.

    It is as if the first of every `count` steps of a block had written the tokens of them all.
    """
    if count == 1:
        return completion
    firsts = np.cumsum([1, *completion.block_steps])

    def merge(steps: list[int]) -> list[int]:
        own = np.array(steps, int)
        first = firsts[np.searchsorted(firsts, own, side="right") - 1]
        return np.where(own > 0, own - (own - first) % count, 0).tolist()

    config = completion.config
    if config.cache == "sub_block":  # A merged step can span sub-blocks, so it runs the block.
        config = dataclasses.replace(config, cache="block")
    steps = {name: merge(getattr(completion, name)) for name in ("steps", "cut_steps")}
    return dataclasses.replace(completion, config=config, **steps)  # type: ignore[arg-type]


def _fit_blocks(
    steps: Steps, positions: Steps, length: int, counts_from_zero: bool | None
) -> tuple[Steps, Steps] | None:
    """Numbers the steps across turns, and finds each token's block start. None if no blocks fit.

    Blocks count from position 0, from the first generated token, or from the start of each turn.
    `counts_from_zero` says which, if that is known.
    """
    opens_turn = np.diff(positions, prepend=-2) > 1
    turn_start = np.maximum.accumulate(positions * opens_turn)
    origins: list[Any] = [0, positions[:1], turn_start]
    if counts_from_zero is not None:
        origins = [0] if counts_from_zero else [positions[:1]]
    for restarts, origin in itertools.product((False, True), origins):
        blocks, own = positions - (positions - origin) % length, steps.copy()
        for first in np.flatnonzero(opens_turn) if restarts else ():
            turn = turn_start == positions[first]
            if own[turn].min() <= own[blocks < blocks[first]].max(initial=0):
                own[turn] += own[:first].max()
        if _in_block_order(own, blocks):
            return own, blocks
    return None


# The records of a job that ran with `--for-replay`.


def for_replay(completion: Completion) -> dict[str, Any]:
    """The fields that `--for-replay` adds to a line of a job's output."""
    cut_token_ids, cut_steps = _rest_of_last_block(_as_verified(completion))
    settings = {name: getattr(completion.config, name) for name in _SETTINGS}
    if isinstance(completion.config.speculation, SelfDraft):  # It makes decoding autoregressive.
        settings["speculation"] = "self_draft"
    return {
        **{name: list(getattr(completion, name)) for name in _LISTS},
        "cut_token_ids": cut_token_ids,
        "cut_steps": cut_steps,
        "config": settings,
    }


def _completion_of(record: Mapping[str, Any]) -> Completion:
    try:
        own = {name: record[name] for name in (*_RESULTS, "entropies", "steps", *_LISTS)}
        return Completion(
            prompt_index=record["index"],
            cut_token_ids=record["cut_token_ids"],
            cut_steps=record["cut_steps"],
            config=GenerationConfig(**record["config"]),
            edits=[Edit(**edit) for edit in record.get("edits", ())],
            message=record.get("message", {}),
            **own,
        )
    except (KeyError, TypeError) as error:
        raise ValueError(
            "each record must be a parsed line from `jetjax generate --for-replay`, "
            f"and one is not ({type(error).__name__}: {error})"
        ) from None
