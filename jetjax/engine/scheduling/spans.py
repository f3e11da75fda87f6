"""Which tokens each slot runs in a pass.

The device lays its batch out by this rule. The host applies it too, in NumPy, once it has read the
last report, and so knows the batch without asking.
"""

from typing import NamedTuple

from jetjax.engine.state.fields import ANY_BLOCK, Column, Fields


class Spans(NamedTuple):
    start: Column
    end: Column  # Side tokens follow this.
    side: Column
    length: Column  # With its twin or its side tokens, or 0 if the slot does not run.
    rows: Column  # Of logits, or 0 if it does not draw.
    first_row: Column  # Counted within its replica.


def spans_of(slots: Fields, size: int) -> Spans:
    """Each slot's span in a pass of `size` tokens a replica. Fields are `[*replicas, slots]`.

    Grants always fit. Steady slots take what is left, and those that find no room wait a pass.
    """
    xp = slots.start.__array_namespace__()
    foreseen = (slots.for_block == slots.block_start) | (slots.for_block == ANY_BLOCK)
    granted, steady = (slots.end > 0) & foreseen, (slots.end == 0) & (slots.steady != 0)
    start = xp.where(granted, slots.start, slots.cached)
    end = xp.where(granted, slots.end, slots.block_end - slots.causal)
    narrow = slots.sub_block_end > 0
    start = xp.where(narrow, slots.sub_block_start, start)
    end = xp.where(narrow, slots.sub_block_end, end)
    draws = steady | (slots.draws != 0)
    # A causal model's side tokens are drafts, which the host writes along with `side_room`.
    optional = xp.where(slots.causal, slots.side_room, xp.minimum(slots.side, slots.side_room))
    side = xp.where(slots.verifying, slots.side, optional) * draws

    able = (slots.done == 0) & (end + side <= slots.capacity)
    length = ((end - start) * (1 + slots.guided) + side) * able
    room = size - (length * granted).sum(axis=-1, keepdims=True)
    runs = able & (granted | steady & ((length * steady).cumsum(axis=-1) <= room))
    rows = (slots.block_rows + side) * (runs & draws)
    return Spans(start, end, side * runs, length * runs, rows, rows.cumsum(axis=-1) - rows)
