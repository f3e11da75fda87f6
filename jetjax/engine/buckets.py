"""Which bucket serves a pass or its rows of logits, and which buckets to compile next.

A GPU takes seconds to compile a bucket, so an engine *plans* only a few coarse ones, and adds a
finer one once enough padding has been wasted. The plan depends on the work and never on the clock.

Where the bucket cannot change a result, the engine does not wait for its plan. It runs whichever
buckets are *ready*, by padding a pass up or cutting a prompt down, while the others compile.
"""

import bisect
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.runtime.buckets import SMALLEST_COARSE, Buckets, coarse_buckets

# A finer bucket starts to compile once it would have saved this many tokens of padding.
WASTE_TO_COMPILE = 1 << 16
# After this many it joins the plan, so a step waits for it if it is not ready.
WASTE_TO_PLAN = 1 << 18
_EFFICIENT_PASS = 16  # A pass of this many times `pass_overhead` gains little from more tokens.


class BucketChooser:
    """The buckets of one kind of program. A count above all `planned` ones gets its fine bucket."""

    def __init__(self, program: str, buckets: Buckets, planned: Iterable[int]) -> None:
        self.program = program
        self.coming: list[int] = []  # Buckets to compile in the background, most urgent first.
        self.wanted: set[int] = set()  # The fine bucket of every count that has been run.
        self._buckets = buckets
        self._planned = sorted(set(planned))
        self._ready: list[int] = []  # Empty while the engine follows its plan.
        self._awaited = 0  # The bucket to wait for, if no ready one will do.
        self._waste: Counter[int] = Counter()  # The padding that each finer bucket would save.

    def fit(self, count: int) -> int:
        """The smallest ready bucket that holds `count`, or else the smallest planned one."""
        return _smallest_holding(self._ready, count) or self._planned_fit(count)

    def choose(self, count: int) -> int:
        """As `fit`, for a step that is about to run. Its padding counts towards a finer bucket."""
        planned, fine = self._planned_fit(count), self._buckets.size(count)
        self.wanted.add(fine)
        if planned > fine:
            self._waste[fine] += planned - fine
            if self._waste[fine] >= WASTE_TO_PLAN:
                self.plan([fine])
            elif self._waste[fine] >= WASTE_TO_COMPILE and self._compiles_early(fine):
                self.coming.append(fine)
        return self.fit(count)

    def plan(self, sizes: Iterable[int]) -> None:
        self._planned = sorted({*self._planned, *sizes})

    def plan_only(self, sizes: Iterable[int]) -> None:
        self._planned = sorted(set(sizes))

    def expect(self, count: int) -> None:
        """Notes that steps of up to `count` are coming."""
        self._awaited = self._planned_fit(count)
        self.coming = [size for size in reversed(self._planned) if size <= self._awaited]

    def use_ready(self, compiled: list[int]) -> None:
        """Prefers these buckets, in ascending order, until this or `follow_plan` is called."""
        enough = compiled and compiled[-1] >= self._awaited
        self._ready = compiled if enough else [*compiled, self._awaited]

    def follow_plan(self) -> None:
        self._ready = []

    def _planned_fit(self, count: int) -> int:
        return _smallest_holding(self._planned, count) or self._buckets.size(count)

    def _compiles_early(self, size: int) -> bool:
        return size not in self.coming and size not in self._ready


class PassBuckets(BucketChooser):
    """The buckets of the model's pass. Prefill is chunked to `limit`, which rises with the work."""

    def __init__(self, config: ResolvedConfig) -> None:
        self._config, self._most = config, config.max_step_tokens
        coarse = [size for size in coarse_buckets(self._most) if size <= config.step_capacity]
        planned = [*coarse, config.buckets.size(self._most)] if config.compiles_slowly else []
        super().__init__("forward", config.buckets, planned)
        self._planned_limit = min(SMALLEST_COARSE, self._most) if planned else self._most
        self._prompt_tokens = 0

    @property
    def limit(self) -> int:
        """The most tokens to schedule in a pass."""
        return min(self._ready[-1], self._most) if self._ready else self._planned_limit

    @property
    def speculation_limit(self) -> int:
        """The most tokens of a pass that speculates. A large bucket has no room for branches."""
        limit = min(self._config.speculation_tokens, self.limit)
        if not self._ready:
            return limit
        return min(limit, max(filter(self._config.max_branches, self._ready), default=0))

    def make_room(self, step_tokens: int, prompt_tokens: int) -> None:
        """Plans for new prompts, and for sequences that take up to `step_tokens` a pass."""
        overhead, smallest = self._config.pass_overhead, self._buckets.smallest
        if self._config.bucket_for_one_sequence and step_tokens <= smallest:
            self.plan([smallest])
        self._prompt_tokens += prompt_tokens
        needed = min(2 * step_tokens, _EFFICIENT_PASS * overhead)  # Half is left for prompts.
        while (limit := self._planned_limit) < self._most:
            passes_saved = self._prompt_tokens / (2 * limit)
            if limit >= needed and passes_saved * overhead < WASTE_TO_PLAN:
                break
            self._planned_limit = min(self._planned_fit(2 * limit), self._most)

        # The first bucket suits the usual pass, which runs one block of each sequence.
        usual = min(max(step_tokens // 2, SMALLEST_COARSE), self._planned_limit)
        first, largest = self._planned_fit(usual), self._planned_fit(self._planned_limit)
        self._awaited = self._awaited or first
        self.coming = [size for size in self._planned if first <= size <= largest]
        self.coming += [size for size in reversed(self._planned) if size < first]

    def use_ready(self, compiled: list[int]) -> None:
        self._ready = compiled or [self._awaited]  # Any bucket will do, since prompts can be cut.

    def plan_only(self, sizes: Iterable[int]) -> None:
        super().plan_only(sizes)
        self._planned_limit = self._most

    def plan_all(self, sizes: list[int]) -> None:
        """Plans these buckets, and passes as large as the largest of them."""
        self.plan(sizes)
        self._planned_limit = max(self._planned_limit, min(max(sizes), self._most))


class EngineBuckets(NamedTuple):
    passes: PassBuckets
    rows: BucketChooser
    filtered_rows: BucketChooser  # With top-k or top-p, whose programs are slow to compile.

    @classmethod
    def of(cls, config: ResolvedConfig) -> Self:
        most, slow = config.max_logit_rows, config.compiles_slowly
        coarse = [min(size, most) for size in coarse_buckets(most)]
        rows = BucketChooser("sample", config.buckets, coarse if slow else [])
        filtered_rows = BucketChooser("filter", config.buckets, [most] if slow else [])
        return cls(PassBuckets(config), rows, filtered_rows)

    def rows_for(self, filters: bool) -> BucketChooser:
        return self.filtered_rows if filters else self.rows


def _smallest_holding(sizes: list[int], count: int) -> int | None:
    place = bisect.bisect_left(sizes, count)
    return sizes[place] if place < len(sizes) else None
