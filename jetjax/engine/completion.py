"""Builds the `Completion` of a sample that has ended."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jetjax.engine.fields import STEP
from jetjax.engine.request import ProcessedRequest
from jetjax.engine.sequence import Sequence
from jetjax.engine.slots import SlotTable, TokenRecords
from jetjax.outputs import Completion, Edit, FinishReason, Metrics
from jetjax.sampling.cache_modes import first_block_start
from jetjax.sampling.outcome import MASKED
from jetjax.text.reply_formats import hidden_tokens

_TRACE_COLUMNS = {
    "step": int,
    "index": int,
    "top_token": int,
    "top_probability": float,
    "entropy": float,
    "revealed": bool,
}


class Ending(NamedTuple):
    """Where an output ends, and why."""

    reason: FinishReason
    num_tokens: int
    by_stop_token: bool = False
    text_end: int | None = None  # The character at which a stop string begins.


def make_completion(
    sequence: Sequence,
    table: SlotTable,
    ending: Ending,
    metrics: Metrics,
    weight_versions: list[int],
) -> Completion:
    request, config, history = sequence.request, sequence.request.config, sequence.history
    progress, records = table.progress(sequence), table.records(sequence)
    start = sequence.prompt_length
    end = start + ending.num_tokens
    tokens, cut = records[start:end], records[end : progress.block_start]
    ids, cut_ids = tokens["id"].tolist(), cut["id"].tolist()
    # Masks are left after a stop that ends its block at once, and after a template's last hole.
    while cut_ids and cut_ids[-1] == MASKED:
        cut_ids.pop()
    origin = first_block_start(start, sequence.block_length, grid=sequence.cache_mode.from_zero)
    block_starts = range(origin, end if ids else origin, sequence.block_length)
    last_steps = _last_steps(sequence, records, block_starts)
    edits = [
        Edit(index=at - start, token_id=token, step=step, logprob=logprob, removed_at=removed_at)
        for (at, removed_at), (token, logprob, _, step, _) in history.removed.items()
        if at < progress.block_start
    ]
    text = _text_before_stop(request, ids, ending)
    reply = request.reply_parser(sequence.sample_index).feed(text, ending.reason)
    step_is_pass = not config.speculation or sequence.cache_mode.self_draft
    return Completion(
        prompt_index=request.prompt_index,
        sample_index=sequence.sample_index,
        text=text,
        finish_reason=ending.reason,
        forward_passes=progress.total_steps if step_is_pass else progress.forward_passes,
        prompt_token_ids=list(request.prompt),
        token_ids=ids,
        logprobs=tokens["logprob"].tolist(),
        entropies=tokens["entropy"].tolist(),
        steps=tokens["step"].tolist(),
        cut_token_ids=[(request.mask_id or 0) if token == MASKED else token for token in cut_ids],
        cut_steps=cut["step"][: len(cut_ids)].tolist(),
        config=config,
        token_texts=request.tokenizer.token_texts(ids) if request.tokenizer is not None else [],
        forced=tokens["forced"].astype(bool).tolist(),
        edits=edits,
        block_steps=[last - before for before, last in itertools.pairwise(last_steps)],
        holes=[completion_text(request, ids[hole]) for hole in request.holes],
        top_logprobs=top_logprobs_of(sequence, start, tokens) if config.top_logprobs else [],
        trace=_trace(sequence, records, origin, last_steps) if config.trace else None,
        metrics=metrics,
        message=reply.as_message(),
        weight_versions=weight_versions,
        records=_sampler_records(sequence, last_steps[-1]),
    )


def top_logprobs_of(
    sequence: Sequence, first: int, tokens: TokenRecords
) -> list[list[tuple[int, float]]]:
    """The likeliest ids at each position from `first` on. A forced token is the only one."""
    return [
        [(token, 0.0)] if forced else sequence.history.top_logprobs[position]
        for position, (token, *_, forced) in enumerate(tokens.tolist(), first)
    ]


def _sampler_records(sequence: Sequence, num_steps: int) -> Any:
    """The records of the sampler's first `num_steps` steps, stacked. None if it keeps none."""
    if (shapes := sequence.request.sampler.traced.decision.record) is None:
        return None

    def stack(shape: jax.ShapeDtypeStruct, *steps: np.ndarray) -> np.ndarray:
        return np.array(steps, shape.dtype).reshape(num_steps, *shape.shape)

    by_step = sequence.history.sampler_records
    return jax.tree.map(stack, shapes, *(by_step[step] for step in range(num_steps)))


def completion_without_statistics(
    request: ProcessedRequest,
    sample_index: int,
    ids: list[int],
    ending: Ending,
    forward_passes: int,
) -> Completion:
    """The completion of a sample that the engine did not run, so that no steps were recorded."""
    ids = ids[: ending.num_tokens]
    text = _text_before_stop(request, ids, ending)
    return Completion(
        prompt_index=request.prompt_index,
        sample_index=sample_index,
        text=text,
        finish_reason=ending.reason,
        forward_passes=forward_passes,
        prompt_token_ids=list(request.prompt),
        token_ids=ids,
        logprobs=[],
        entropies=[],
        steps=[],
        cut_token_ids=[],
        cut_steps=[],
        config=request.config,
        token_texts=request.tokenizer.token_texts(ids) if request.tokenizer is not None else [],
        message=request.reply_parser(sample_index).feed(text, ending.reason).as_message(),
    )


def completion_text(request: ProcessedRequest, ids: list[int]) -> str:
    if request.tokenizer is None:
        return ""
    if request.grammar and request.config.skip_special_tokens:
        return request.grammar.vocabulary.text(ids)
    codec = request.tokenizer.codec
    hidden = hidden_tokens(codec) if request.config.skip_special_tokens else {}
    return codec.text([token for token in ids if token not in hidden], special_tokens=True)


def _text_before_stop(request: ProcessedRequest, ids: list[int], ending: Ending) -> str:
    """The output's text, without the stop token or stop string that ended it."""
    return completion_text(request, ids[: len(ids) - ending.by_stop_token])[: ending.text_end]


def _last_steps(sequence: Sequence, records: TokenRecords, block_starts: range) -> list[int]:
    """0, and then the last step of each block."""
    if recorded := sequence.history.block_ends:
        last = [recorded.get(start, 0) for start in block_starts]
    else:
        steps = records["step"][block_starts.start :].tolist()
        blocks = itertools.batched(steps, sequence.block_length)
        last = [*map(max, itertools.islice(blocks, len(block_starts)))]
    return list(itertools.accumulate(last, max, initial=0))


def _trace(
    sequence: Sequence, records: TokenRecords, origin: int, last_steps: list[int]
) -> dict[str, np.ndarray]:
    """`Completion.trace`, in order of step and index, without dropped or unfinished steps."""
    history = sequence.history
    written = {(at, old[STEP]) for (at, _), old in history.removed.items()}
    written |= {(at, step) for at, (*_, step, forced) in enumerate(records.tolist()) if not forced}
    rows = []
    for (at, block_step), statistics in history.trace.items():
        block = (at - origin) // sequence.block_length
        if block + 1 >= len(last_steps):
            continue
        if (step := last_steps[block] + block_step + 1) <= last_steps[block + 1]:
            rows.append((step, at - sequence.prompt_length, *statistics, (at, step) in written))
    columns = np.array(sorted(rows), float).reshape(-1, len(_TRACE_COLUMNS)).T
    return {
        name: column.astype(kind)
        for (name, kind), column in zip(_TRACE_COLUMNS.items(), columns, strict=True)
    }
