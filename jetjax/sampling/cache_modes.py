"""The cache modes: which positions a step runs, and which keys and values it reuses.

A pass writes the keys and values of every token that it runs, and reads the rest from the cache as
an earlier pass left them. The approximate modes keep keys that were computed beside masks. A
sequence that has lost its pages therefore repeats those passes, masks included, before it samples.

Each mode is one subclass of `CacheMode`, from which the engine, scoring and replay all take its
rule. To add a mode, write such a class and put it at the end of `_MODES`. Then list its name in the
`caches` of the families that support it, in `model/families.py`.
"""

import abc
import dataclasses
from typing import ClassVar, NamedTuple, Protocol

from jetjax.model import masks
from jetjax.model.families import Family
from jetjax.model.masks import Positions

type Range = tuple[Positions, Positions]  # A start, and an end that is not included.


class Extent(Protocol):
    """The sizes of a sequence. They are ints in the engine and in scoring, and arrays in replay."""

    @property
    def prompt_length(self) -> Positions: ...
    @property
    def block_length(self) -> Positions: ...
    @property
    def canvas_end(self) -> Positions:
        """The end of the sequence's last block."""


class CacheState(Extent, Protocol):
    @property
    def cached(self) -> int:
        """Positions with reusable keys. After a step, that is the start of the step's block."""


class Window(NamedTuple):
    """The next pass over one sequence, which runs the positions from `start` to `end`."""

    start: int
    end: int
    kv_len: int  # Every token sees the keys before this. On a grid it also sees its own block.
    num_committed: int  # After the pass, this many leading positions have reusable keys.
    masks_from: int | None = None  # Set if the pass repeats one that had masks from here on.
    needs_from: int | None = None  # The pass that samples must run the tokens from here on.


@dataclasses.dataclass(frozen=True)
class CacheMode(abc.ABC):
    """The rule of one cache mode, for one family's models.

    The engine calls `window` before each pass. Scoring and replay rebuild what those passes saw
    from `step_range`, `visible_end` and `masks_beside`, which take arrays as well as ints.
    """

    shift: int  # Position p takes its logits from the token at p - shift.
    time_schedule: bool  # Each step's quota follows Dream's schedule.
    quota_from_masks: bool  # The quotas leave out the part of the prompt that lies in the block.

    on_grid: ClassVar[bool] = False  # The prompt is in blocks too, and no block sees a later one.
    from_zero: ClassVar[bool] = False  # Blocks count from position 0, not from the prompt's end.
    whole_canvas: ClassVar[bool] = False  # A block sees the masks of all later blocks.
    exact: ClassVar[bool] = False  # No key depends on a later block, so prefixes can be shared.
    sub_block: ClassVar[bool] = False  # A step may run a single sub-block: see `runs_sub_block`.
    focus: ClassVar[bool] = False  # See `FocusCache`.
    causal: ClassVar[bool] = False
    encodes: ClassVar[bool] = False  # Text before the block is causal, so it can be cut anywhere.
    seeded: ClassVar[bool] = False  # See `SeededCache`.
    self_draft: ClassVar[bool] = False  # See `SelfDraftCache`.
    replayable: ClassVar[bool] = True  # `replay` can reproduce what each step saw.

    @property
    def narrows(self) -> bool:
        """Whether a step may run part of its block, and read the rest as earlier steps left it."""
        return self.sub_block or self.focus

    @property
    def first_alone(self) -> bool:
        """Whether only a block's first step runs the token that predicts its first position."""
        return False

    @property
    def in_order(self) -> bool:
        """Whether a stop token with no mask before it ends its block at once."""
        return False

    @property
    def lead(self) -> int:
        """How many tokens before a block its first step must run, for their logits."""
        return int(self.shift or self.seeded)

    @abc.abstractmethod
    def window(self, state: CacheState, start: int, step: int) -> Window:
        """The next pass towards step number `step` of the block that begins at `start`."""

    def step_range(self, sequence: Extent, start: Positions) -> Range:
        """The positions that each step runs again, once the block at `start` is under way."""
        return start, start + sequence.block_length

    def visible_end(self, sequence: Extent, position: Positions) -> Positions:
        """The end of the keys that the token at `position` attends to."""
        if self.whole_canvas:
            return sequence.canvas_end
        first_block = self.first_block(sequence)
        if self.exact:
            return masks.block_end(position, sequence.block_length, first_block)
        return masks.block_end_after_prompt(position, sequence.block_length, first_block)

    def masks_beside(self, sequence: Extent, position: Positions) -> Range:
        """The masks past `visible_end` that `position` also saw when its keys were cached."""
        return 0, 0

    def first_block(self, sequence: Extent) -> Positions:
        """The start of the first block that has a position to generate."""
        return first_block_start(sequence.prompt_length, sequence.block_length, grid=self.from_zero)

    def _later_step(self, state: CacheState, start: int) -> Window:
        """The pass of a step that finds all the keys before its block in the cache."""
        run_start, run_end = self.step_range(state, start)
        return Window(run_start, run_end, self.visible_end(state, start), run_start)


# Exact modes, for models in which no block attends to a later one.


class BlockCache(CacheMode):
    """`"block"`: a step runs its block, and also the finished tokens that are not cached yet."""

    on_grid = from_zero = exact = True

    @property
    def in_order(self) -> bool:
        return bool(self.shift)

    @property
    def first_alone(self) -> bool:
        return self.in_order

    def window(self, state: CacheState, start: int, step: int) -> Window:
        # With shifted logits, the pass that commits a block predicts the next one's first position.
        needs_from = start - 1 if self.shift and not step else None
        return Window(state.cached, start + state.block_length, 0, start, needs_from=needs_from)


class AnchoredCache(BlockCache):
    """`"anchored"`: like `"block"`, but the first block starts at the end of the prompt."""

    from_zero = False


class SubBlockCache(BlockCache):
    """`"sub_block"`, from Fast-dLLM v2: like `"block"`, but some steps run only one sub-block.

    The device narrows the window, since only it knows where the first mask is.
    """

    sub_block = True


class FocusCache(BlockCache):
    """`"focus"`: like `"block"`, but a step runs the block only as far as its first few masks.

    It starts at the previous step's first mask, so it runs every token that that step revealed.
    Tokens to its left keep their keys, and positions to its right are not seen. The block is
    committed whole, so later blocks see exact keys.
    """

    focus = True
    replayable = False


class CausalCache(CacheMode):
    """For causal models. A block is one position, which the token before it predicts."""

    on_grid = from_zero = exact = causal = True

    def window(self, state: CacheState, start: int, step: int) -> Window:
        return Window(state.cached, start, 0, start)


class SelfDraftCache(CausalCache):
    """For `SelfDraft`. The last token may run beside masks, so a pass does not commit it."""

    self_draft = True

    def window(self, state: CacheState, start: int, step: int) -> Window:
        return super().window(state, start, step)._replace(num_committed=start - 1)


class EncoderCache(AnchoredCache):
    """For DiffusionGemma. A finished block is encoded in the same pass as the next block's step."""

    encodes = True

    def window(self, state: CacheState, start: int, step: int) -> Window:
        return super().window(state, start, step)._replace(needs_from=start)


class SeededCache(EncoderCache):
    """For Nemotron. The first step of an empty block runs only the finished text, causally.

    That pass commits the text, and its last token predicts the block's first, the *seed*. In later
    steps each position predicts itself. So does every position of a block in which a grammar or a
    template has already written a token.
    """

    seeded = True

    @property
    def in_order(self) -> bool:
        return True

    def window(self, state: CacheState, start: int, step: int) -> Window:
        if step:
            return super().window(state, start, step)
        return Window(state.cached, start, 0, start, needs_from=start - 1)


# Modes for models with full attention. All of them but `NoCache` are approximate.


class NoCache(CacheMode):
    """`"none"`: every step runs the whole canvas."""

    whole_canvas = True

    def step_range(self, sequence: Extent, start: Positions) -> Range:
        return 0, sequence.canvas_end

    def window(self, state: CacheState, start: int, step: int) -> Window:
        return self._later_step(state, start)


class PrefixCache(CacheMode):
    """`"prefix"`, from Fast-dLLM: a block's first step runs the whole canvas.

    Its later steps reuse the keys before the block.
    """

    whole_canvas = True

    @property
    def first_alone(self) -> bool:
        return bool(self.shift)

    def step_range(self, sequence: Extent, start: Positions) -> Range:
        return start, sequence.canvas_end

    def window(self, state: CacheState, start: int, step: int) -> Window:
        if state.cached == start:
            return self._later_step(state, start)
        end = state.canvas_end
        return Window(0, end, end, start, masks_from=start if step else None)


class DualCache(PrefixCache):
    """`"dual"`, from Fast-dLLM: like `"prefix"`, but the keys after the block are reused too."""

    def step_range(self, sequence: Extent, start: Positions) -> Range:
        return start, start + sequence.block_length


class VarCache(CacheMode):
    """`"var"`, from dLLM-Var: a block's first step also runs the block before it, or the prompt.

    So the keys of every block are cached from beside the masks of the next block.
    """

    def masks_beside(self, sequence: Extent, position: Positions) -> Range:
        next_block = self.visible_end(sequence, position)
        return next_block, next_block + sequence.block_length

    def window(self, state: CacheState, start: int, step: int) -> Window:
        if state.cached == start:
            return self._later_step(state, start)
        next_block, end = self.masks_beside(state, state.cached)
        repeats = next_block < start or step > 0
        return Window(state.cached, end, end, next_block, next_block if repeats else None)


class ImposedBlockCache(CacheMode):
    """`"block"` for a model with full attention, as JetEngine runs it.

    Attention is made block-causal, except that the prompt's whole blocks all see each other.
    """

    on_grid = from_zero = True

    def window(self, state: CacheState, start: int, step: int) -> Window:
        return Window(state.cached, start + state.block_length, self.first_block(state), start)


# By the values of `GenerationConfig.cache`. A `ReplayBatch` stores a mode as its index here.
_MODES: dict[str, type[CacheMode]] = {
    "block": BlockCache,
    "none": NoCache,
    "prefix": PrefixCache,
    "dual": DualCache,
    "var": VarCache,
    "sub_block": SubBlockCache,
    "anchored": AnchoredCache,
    "focus": FocusCache,
}
# Where a name has another meaning under a family's attention pattern.
_BY_ATTENTION: dict[tuple[str, str], type[CacheMode]] = {
    ("full", "block"): ImposedBlockCache,
    ("causal", "block"): CausalCache,
    ("canvas", "anchored"): EncoderCache,
    ("canvas", "block"): EncoderCache,
    ("seeded", "anchored"): SeededCache,
}
CACHES = tuple(_MODES)
WHOLE_CANVAS = tuple(name for name, mode in _MODES.items() if mode.whole_canvas)


def cache_mode_for(
    family: Family,
    cache: str | None = None,
    block_length: int | None = None,
    *,
    self_draft: bool = False,
) -> CacheMode:
    """The mode named `cache` for a family's models, or else the family's default mode."""
    if self_draft or (family.attention == "seeded" and block_length == 1):
        causal = SelfDraftCache if self_draft else CausalCache
        return causal(shift=1, time_schedule=False, quota_from_masks=False)
    name = cache or family.caches[0]
    mode = _BY_ATTENTION.get((family.attention, name), _MODES[name])
    return mode(int(family.shifted), family.time_schedule, family.quota_from_masks)


def on_grid(cache: str | None) -> bool:
    """`CacheMode.on_grid`, for callers that know only the mode's name."""
    return _MODES[cache or "block"].on_grid


def from_zero(cache: str | None) -> bool:
    """`CacheMode.from_zero`, for callers that know only the mode's name."""
    return _MODES[cache or "block"].from_zero


def replayable(cache: str | None) -> bool:
    """`CacheMode.replayable`, for callers that know only the mode's name."""
    return _MODES[cache or "block"].replayable


def first_block_start(
    prompt_length: Positions, block_length: Positions, *, grid: bool
) -> Positions:
    """The start of the first block to generate. With `grid`, blocks count from position 0."""
    return prompt_length - prompt_length % block_length * grid


def sub_block_range(
    first_mask: Positions, sub_block_length: Positions, block_length: Positions
) -> Range:
    """The sub-block that a step fills, which is the one that holds the block's first mask.

    All positions count from the start of the block. A block's last sub-block may be short.
    """
    start = first_mask - first_mask % sub_block_length
    end = start + sub_block_length
    return start, end - (end > block_length) * (end - block_length)


def runs_sub_block(
    first_mask: Positions,
    sub_block_length: Positions,
    *,
    step: Positions,
    last_step: Positions,
    after_prompt: Positions,
) -> Positions:
    """Whether step number `step` of a block runs only its `sub_block_range`, under `"sub_block"`.

    Such a step sees the rest of the block as the last whole step left it. A step runs the whole
    block until the sub-block's first token is there, and so does the block's `last_step`. If the
    block starts `after_prompt`, its step 0 only writes the first token, so step 1 is whole too.
    """
    return (first_mask % sub_block_length > 0) & (step > after_prompt) & (step < last_step)
