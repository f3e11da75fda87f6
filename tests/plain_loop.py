"""Greedy decoding as a plain loop over `jetjax.logits`, to hold the engine against."""

from types import SimpleNamespace

import numpy as np
from scipy.special import log_softmax

import jetjax

_PADDED = 48  # One shape, so one program.


def most_confident(view, count=None):
    """The masks to fill, as `low_confidence_static` picks them."""
    order = sorted(np.flatnonzero(view.masked), key=lambda place: -view.confidence[place])
    return order[: view.quota if count is None else count]


def by_confidence(view, _):
    return {"write": most_confident(view)}


def logits_of(params, tokens, block_length):
    """Those of each position, after any shift."""
    padded = np.pad(tokens, (0, _PADDED - len(tokens)))[None]
    logits = jetjax.logits(params, padded, block_length=block_length, lengths=[len(tokens)])
    return np.roll(np.float64(logits[0]), params.config.family.shifted, axis=0)


def decode(params, prompt, rest, block_length, steps, rule=by_confidence, extra_steps=0, **options):
    """`rest` follows the prompt, with None for each mask.

    `rule(view, memory)` returns a dict: the places to `write`, and perhaps the `tokens` for the
    block, the places to `reopen`, and `done`. The options are `scale` for guidance, and
    `adjust(logits, tokens so far, step)`.
    """
    model, start = params.config, len(prompt)
    mask, first = model.mask_token_id, start - start % block_length * (not model.full_attention)
    rest = [*rest, *[None] * ((first - start - len(rest)) % block_length)]
    given = np.array([True] * start + [token is not None for token in rest])
    tokens = np.array([*prompt, *(mask if token is None else token for token in rest)])
    filled, step_of, logprobs = given.copy(), np.zeros(len(tokens), int), np.zeros(len(tokens))
    edits, views, count = [], [], 0
    for at in range(first, len(tokens), block_length):
        own, memory = slice(at, at + block_length), {}
        seen = len(tokens) if model.full_attention else own.stop
        for step in range(
            (steps + extra_steps) * (not given[at : start + len(rest)][:block_length].all())
        ):
            count += 1
            logits = logits_of(params, tokens[:seen], block_length)[own]
            if scale := options.get("scale"):
                bare = logits_of(params, np.where(given, mask, tokens)[:seen], block_length)[own]
                logits = bare + (scale + 1) * (logits - bare)
            if adjust := options.get("adjust"):
                logits = adjust(logits, np.where(filled, tokens, -1)[: own.stop], step)
            logp = log_softmax(logits, axis=1)
            top = np.where(model.drawable_ids(), logp, -np.inf).argmax(axis=1)
            view = SimpleNamespace(
                masked=~filled[own],
                editable=filled[own] & ~given[own],
                current=tokens[own].copy(),
                logits=logits,
                logp=logp,
                top=top,
                confidence=np.exp(logp[np.arange(block_length), top]),
                quota=block_length // steps + (step < block_length % steps) if step < steps else 1,
                step=step,
                start=at,
                count=count,
            )
            views.append(view)
            choice, last = rule(view, memory), step + 1 == steps + extra_steps
            new, reopen = choice.get("tokens", top), set(() if last else choice.get("reopen", ()))
            write = {*choice["write"], *(np.flatnonzero(view.masked) if last else ())}
            for place in sorted(write | reopen):
                index = at + place
                if filled[index]:
                    if place not in reopen and new[place] == tokens[index]:
                        continue
                    edits.append((index - start, tokens[index], step_of[index], count))
                filled[index] = place not in reopen
                tokens[index] = new[place] if filled[index] else mask
                step_of[index], logprobs[index] = count, logp[place, new[place]]
            if filled[own].all() and choice.get("done", True):
                break
    columns = {"tokens": tokens, "steps": step_of, "logprobs": logprobs}
    lists = {name: column[start:].tolist() for name, column in columns.items()}
    return SimpleNamespace(**lists, edits=edits, views=views, passes=count)


def assert_matches(completion, expected):
    kept = len(completion.token_ids)
    assert completion.token_ids == expected.tokens[:kept]
    assert completion.steps == expected.steps[:kept]
    assert [(e.index, e.token_id, e.step, e.removed_at) for e in completion.edits] == expected.edits
    assert completion.forward_passes == sum(completion.block_steps) == expected.passes
    np.testing.assert_allclose(completion.logprobs, expected.logprobs[:kept], atol=1e-3)


def assert_replays(params, completions):
    batch = jetjax.ReplayBatch.from_completions(completions)
    np.testing.assert_allclose(jetjax.replay(params, batch), batch.logprobs, atol=1e-3)
