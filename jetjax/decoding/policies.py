"""The cache modes. Each says which positions a step runs, and which keys and values it reuses.

A pass writes the keys and values of all that it runs, and reads the rest from the cache as an
earlier pass left them. The approximate modes keep keys that were computed beside masks. A sequence
that has lost its pages therefore repeats those passes, masks and all, before it draws again.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from jetjax.model.families import Family

CACHES = ("block", "none", "prefix", "dual", "var")
WHOLE_CANVAS = ("none", "prefix", "dual")  # Under these, a block sees the masks of all later ones.


class Canvas(Protocol):
    prompt_length: int
    block_length: int
    canvas_end: int  # Where its last block ends.
    cached: int  # The `keeps` of its last pass, or 0 if it has no pages.


class Window(NamedTuple):
    """The next pass over one sequence."""

    start: int
    end: int
    horizon: int  # Every token sees the keys before this. On a grid it also sees its own block.
    keeps: int
    masks_from: int | None = None  # Set if it repeats a pass that had masks from there on.


class Policy(NamedTuple):
    window: Callable[[Canvas, int, int], Window]  # Of a block's start, and the step within it.
    on_grid: bool  # Blocks are aligned to position 0, and none sees a later one.
    exact: bool  # Keys depend on no token past their block, so prefixes can be shared.
    shift: int  # Position p takes its logits from the token at p - shift.
    time_schedule: bool
    first_alone: bool  # Later steps do not run the token that gives the block's first position.


def _causal(canvas: Canvas, start: int, step: int) -> Window:
    """A block is one position, which is read off the token before it and so is never run."""
    return Window(canvas.cached, start, 0, start)


def _block_causal(canvas: Canvas, start: int, step: int) -> Window:
    return Window(canvas.cached, start + canvas.block_length, 0, start)


def _block(canvas: Canvas, start: int, step: int) -> Window:
    """JetEngine's way: block-causal, but the prompt's whole blocks all see each other."""
    prefill = canvas.prompt_length - canvas.prompt_length % canvas.block_length
    return Window(canvas.cached, start + canvas.block_length, prefill, start)


def _none(canvas: Canvas, start: int, step: int) -> Window:
    return Window(0, canvas.canvas_end, canvas.canvas_end, 0)


def _prefix(canvas: Canvas, start: int, step: int) -> Window:
    """Fast-dLLM's: a block's first step runs the whole canvas, and the others from the block on."""
    end = canvas.canvas_end
    if canvas.cached == start:
        return Window(start, end, end, start)
    return Window(0, end, end, start, masks_from=start if step else None)


def _dual(canvas: Canvas, start: int, step: int) -> Window:
    """As `_prefix`, but the later steps run the block alone."""
    if canvas.cached == start:
        return Window(start, start + canvas.block_length, canvas.canvas_end, start)
    return _prefix(canvas, start, step)


def _var(canvas: Canvas, start: int, step: int) -> Window:
    """dLLM-Var's: a block's first step also runs the block before it, or the prompt."""
    cached, length = canvas.cached, canvas.block_length
    if cached == start:
        return Window(start, start + length, start + length, start)
    opened = cached + length if cached else canvas.prompt_length
    repeat = opened < start or step > 0
    return Window(cached, opened + length, opened + length, opened, opened if repeat else None)


_FULL_ATTENTION = {"block": _block, "none": _none, "prefix": _prefix, "dual": _dual, "var": _var}


def policy_for(family: Family, cache: str) -> Policy:
    exact = {"causal": _causal, "block_causal": _block_causal}.get(family.attention)
    return Policy(
        window=exact or _FULL_ATTENTION[cache],
        on_grid=on_grid(cache),
        exact=exact is not None,
        shift=int(family.shifted),
        time_schedule=family.time_schedule,
        first_alone=family.shifted and cache in ("prefix", "dual"),
    )


def on_grid(cache: str | None) -> bool:
    """In the other modes, blocks start at the end of the prompt."""
    return cache in ("block", None)


def first_block_start(prompt_length: int, block_length: int, *, grid: bool) -> int:
    return prompt_length - prompt_length % block_length * grid
