"""Scheduling for a model with sliding layers, whose keys have a pool of pages of their own.

A sequence holds only the pages that its window still reaches. Those that it lets go of stay
published until their room is needed, so a prefix can be shared while its last window is there.
"""

from collections.abc import Callable

from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.engine.scheduling.pages import PagePool
from jetjax.engine.scheduling.scheduler import Grant, Scheduler
from jetjax.engine.scheduling.sequence import Sequence


class SlidingScheduler[S: Sequence](Scheduler[S]):
    def __init__(self, config: ResolvedConfig, on_release: Callable[[S], None]) -> None:
        super().__init__(config, on_release)
        self._window, self.window_pool = config.window, PagePool(config.window_pages)

    def remove(self, sequence: S) -> None:
        self.window_pool.release(sequence.window_pages)
        super().remove(sequence)

    def clear(self) -> None:
        super().clear()
        self.window_pool = PagePool(self.window_pool.num_pages)

    def publish(self, sequence: S) -> None:
        """Offers final pages for sharing, and frees those that the window has left."""
        first, held, start = sequence.published, sequence.window_pages, sequence.window_start
        super().publish(sequence)
        for index in range(first, sequence.published):
            self.window_pool.publish(held[index - start], sequence.page_key(index, self._page_size))
        if (passed := self._first_page(sequence.cached) - start) > 0:
            self.window_pool.release(held[:passed])
            sequence.window_pages, sequence.window_start = held[passed:], start + passed

    def _take_pages(self, grant: Grant[S], shared: list[int]) -> bool:
        """Takes pages from both pools. A prompt gets the sliding layers' one chunk at a time."""
        sequence, start, reused = grant.sequence, grant.sequence.window_start, []
        if shared:
            start = self._first_page(len(shared) * self._page_size)
            reused = self._published_pages(sequence, range(start, len(shared)))
        held_end = start + len(reused) + len(sequence.window_pages)
        # A sequence that draws may go on by itself, as far as its other pages reach.
        end = max(-(-grant.end // self._page_size), len(sequence.pages) * grant.draws)
        lacking = max(end - held_end, 0)
        if not (self.window_pool.has_room(lacking, reused) and super()._take_pages(grant, shared)):
            return False
        sequence.window_pages += self.window_pool.take(lacking, reused) or []
        sequence.window_start = start
        return True

    def _cached_prefix(self, sequence: S) -> list[int]:
        """The longest whose last window is there too."""
        pages, usable, run = super()._cached_prefix(sequence), 0, 0
        for count in range(1, len(pages) + 1):
            run = run + 1 if self._published_pages(sequence, range(count - 1, count)) else 0
            if run >= count - self._first_page(count * self._page_size):
                usable = count
        return pages[:usable]

    def _published_pages(self, sequence: S, indices: range) -> list[int]:
        found = (self.window_pool.find(sequence.page_key(n, self._page_size)) for n in indices)
        return [page for page in found if page is not None]

    def _first_page(self, position: int) -> int:
        """The first page that a token at `position` sees in a sliding layer."""
        return max(position - self._window + 1, 0) // self._page_size
