"""The tokens of a pass: planned on the host, and laid out on the device.

A pass starts before the host has read the last draw. So the plan refers to that draw's rows for the
tokens that it lacks, and gives each block that might just have ended an *extra*: the masks of the
next block. The device adds the extras of the blocks that did end, while the batch has room. A block
whose extra finds none is only committed, and its sequence goes on in the following pass. Blocks off
the grid get no extras: see `Request.upcoming`. Guessed states of a block that did end are dropped.
"""

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jetjax.engine.limits import Limits
from jetjax.engine.request import Request
from jetjax.engine.scheduler import Span
from jetjax.engine.speculation.speculator import Sight, State
from jetjax.model.attention import Selection
from pallas_kernels.attention import Layout, cut_tiles, spread

_FACTS = 7  # From `start` to `wanted`.


class SpanBatch(NamedTuple):
    tokens: Int[Array, "tokens"]  # Without the extras. ~i stands for row i of the last draw.
    sights: Int[Array, "tokens 4"]  # The `Sight` of each of those, or zeros.
    start: Int[Array, "spans"]
    length: Int[Array, "spans"]
    extra: Int[Array, "spans"]
    guessed: Int[Array, "spans"]  # The last tokens of `length`, which an extra replaces.
    grid: Int[Array, "spans"]  # The block length, or 1 for blocks off the grid.
    horizon: Int[Array, "spans"]
    wanted: Int[Array, "spans"]  # Logits can only come from this many of its last tokens.
    page_table: Int[Array, "spans width"]


class TokenBatch(NamedTuple):
    tokens: Int[Array, "tokens"]
    positions: Int[Array, "tokens"]
    slots: Int[Array, "tokens"]
    layout: Layout
    wanted: Selection | None


class Plan:
    """One replica's part of a pass."""

    batch: SpanBatch

    def __init__(
        self, spans: list[Span[Request]], first_row: Mapping[State, int], early_share: float
    ) -> None:
        """`first_row` locates each drawing request in the last draw."""
        self._spans = spans
        # A request's list is replaced when it loses its pages, which voids its part of the pass.
        self._pages = [span.sequence.pages for span in spans]
        self._ids: list[int] = []
        self._sights: list[tuple[int, Sequence[Sight]]] = []  # With the token at which they end.
        self._facts: list[int] = []  # Each span's entries in `SpanBatch`, one after another.
        for span in spans:
            self._add(span, first_row)
        self._lengths = self._facts[1::_FACTS]
        self._sides = [span.side for span in spans]
        pairs = zip(self._facts[2::_FACTS], self._facts[3::_FACTS], strict=True)
        self._extras = [extra for extra, guessed in pairs if extra and not guessed]
        self._early_share = early_share

    def wanted_size(self, limits: Limits) -> int:
        free = min(len(self._ids) + sum(self._extras), limits.free_tokens)
        return limits.bucket(max(len(self._ids) + _room_for(self._extras, self._early_share), free))

    @property
    def logit_tokens(self) -> int:
        """At most this many of its tokens give logits, whichever blocks have ended."""
        return sum(self._facts[6::_FACTS])

    def pack(self, size: int, limits: Limits) -> SpanBatch:
        tokens: Any = np.zeros(size, np.int32)
        tokens[: len(self._ids)] = self._ids
        sights: Any = np.zeros((size, len(Sight._fields)), np.int32)
        for end, own in self._sights:
            sights[end - len(own) : end] = own
        facts: Any = np.zeros((min(size, limits.max_sequences), _FACTS), np.int32)
        facts.ravel()[: len(self._facts)] = self._facts
        table: Any = np.zeros((len(facts), limits.table_width), np.int32)
        held = np.arange(limits.table_width) < np.array([*map(len, self._pages)], np.int32)[:, None]
        table[: len(held)][held] = np.fromiter(itertools.chain.from_iterable(self._pages), np.int32)
        self.batch = SpanBatch._make((tokens, sights, *facts.T, table))
        return self.batch

    def settle(self, ended: Container[Request]) -> float | None:
        """Repeats the device's choice of extras. Returns the share that was needed, if any."""
        if not (self._extras or any(self._sides)):
            return None
        flags: Any = np.zeros(len(self.batch.extra), bool)
        flags[: len(self._spans)] = [span.sequence in ended for span in self._spans]
        self._lengths = _lengths(self.batch, flags).tolist()
        dropped = (self.batch.guessed * flags).tolist()
        self._sides = [side - own for side, own in zip(self._sides, dropped, strict=False)]
        needed = np.count_nonzero(self.batch.extra * flags * (self.batch.guessed == 0))
        return needed / len(self._extras) if self._extras else None

    def live_spans(self) -> list[Span[Request]]:
        """The spans as they ran, less those of a wrong guess or of requests without their pages."""
        spans = []
        for (request, start, _, planned, _), pages, length, side in zip(
            self._spans, self._pages, self._lengths, self._sides, strict=False
        ):
            window = request.window
            guessed_right = window.start == start and window.horizon == planned.horizon
            if guessed_right and request.pages is pages:
                spans.append(Span(request, start, start + length - side, window, side))
        return spans

    @property
    def tokens(self) -> int:
        return sum(self._lengths)

    @property
    def origins(self) -> dict[Request, int]:
        """What to add to a position of each request to find it among the replica's tokens."""
        origins, first = {}, 0
        for span, length in zip(self._spans, self._lengths, strict=False):
            origins[span.sequence] = first - span.start
            first += length
        return origins

    def _add(self, span: Span[Request], first_row: Mapping[State, int]) -> None:
        """Appends the span's tokens and facts."""
        request, start, end, window, side = span
        ids = request.tokens[start : window.masks_from or end]
        extra = guessed = 0
        on_grid = request.policy.on_grid
        if request.drawing:
            for row, position in enumerate(request.masked, first_row[request]):
                ids[position - start] = ~row
            # A last step is sure to end its block, so side tokens that follow it are no guesses.
            if not request.on_last_step:
                extra, guessed = (end - len(request.tokens)) * on_grid, side
        length = end - start - extra
        self._ids += ids
        if length > len(ids):
            self._ids += [request.task.mask_id or 0] * (length - len(ids))
        if request.speculator and (tail := request.speculator.tail(side)):
            self._ids[len(self._ids) - tail.replaces :] = tail.ids
            if tail.sights:
                self._sights.append((len(self._ids), tail.sights))
        grid = request.block_length if on_grid else 1
        wanted = (grid if on_grid else length) + side  # Off the grid, a block may lie anywhere.
        self._facts += (start, length + side, extra, guessed, grid, window.horizon, wanted)


def lay_out(
    batch: SpanBatch,
    revealed: Int[Array, "capacity"],
    mask_id: int,
    group_size: int,
    num_pages: int,
    page_size: int,
    last_rows: int | None,
) -> TokenBatch:
    """On the device. `revealed` has each row's token from the last draw, or a negative number.

    With `last_rows`, it also selects the tokens that can give logits, padded to that many.
    """
    known = jnp.where(batch.tokens < 0, revealed[~batch.tokens], batch.tokens)
    masks_before = jnp.append(0, jnp.cumsum(known < 0))
    given_first = batch.length.cumsum() - batch.length
    ended = masks_before[given_first + batch.length - batch.guessed] == masks_before[given_first]
    lengths = _lengths(batch, ended)

    span, offset = spread(lengths, len(batch.tokens))
    real = span < len(lengths)
    given = real & (offset < (batch.length - batch.guessed * ended)[span])
    tokens, sights = (array[given_first[span] + offset] for array in (known, batch.sights))
    tokens = jnp.where(given & (tokens >= 0), tokens, mask_id)
    positions = jnp.where(real, batch.start[span] + offset, 0)
    page = jnp.where(real, batch.page_table[span, positions // page_size], num_pages)
    slots = page * page_size + positions % page_size

    # Unless it has a sight of its own, a token sees to the end of its block, or to the horizon.
    grid = jnp.maximum(batch.grid[span], 1)
    prefix_end = real * jnp.maximum((positions // grid + 1) * grid, batch.horizon[span])
    usual, aside = jnp.broadcast_arrays(positions, prefix_end, 0, 0), given & (sights[:, -1] > 0)
    positions, prefix_end, own_start, own_end = (
        jnp.where(aside, *pair) for pair in zip(sights.T, usual, strict=True)
    )
    tiles = cut_tiles(lengths, jnp.maximum(prefix_end, own_end), group_size)
    layout = Layout(batch.page_table, tiles, prefix_end, own_start, own_end)
    wanted = _select(layout, lengths, batch.wanted, last_rows, group_size) if last_rows else None
    return TokenBatch(tokens, positions, slots, layout, wanted)


def _select(
    layout: Layout,
    lengths: Int[Array, "spans"],
    wanted: Int[Array, "spans"],
    rows: int,
    group_size: int,
) -> Selection:
    """The last `wanted` tokens of each span."""
    counts = jnp.minimum(wanted, lengths)
    span, offset = spread(counts, rows)
    first, padding = lengths.cumsum() - counts, len(layout.prefix_end)
    places = jnp.where(span < len(counts), first[span] + offset, padding)
    prefix_end, own_start, own_end = (
        bound.at[places].get(mode="fill", fill_value=0)
        for bound in (layout.prefix_end, layout.own_start, layout.own_end)
    )
    tiles = cut_tiles(counts, jnp.maximum(prefix_end, own_end), group_size)
    return Selection(places, Layout(layout.page_table, tiles, prefix_end, own_start, own_end))


def _lengths(batch: SpanBatch, ended: Bool[Array, "spans"]) -> Int[Array, "spans"]:
    """Each span's length with its extra, where that is needed and fits. For NumPy and JAX alike."""
    needed, length = batch.extra * ended, batch.length - batch.guessed * ended
    return length + needed * (needed.cumsum() <= len(batch.tokens) - length.sum())


def _room_for(extras: list[int], early_share: float) -> int:
    """Tokens for as many extras as are expected to be needed, plus 2.5 standard deviations."""
    expected = len(extras) * early_share
    return sum(extras[: int(expected + 2.5 * math.sqrt(expected * max(1 - early_share, 0)))])
