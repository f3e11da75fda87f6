"""The pool of cache pages, and the index through which equal prefixes share them."""

from collections import OrderedDict
from collections.abc import Sequence


class PagePool:
    """A published page keeps its contents after its last holder leaves, until room runs out."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._holders = [0] * num_pages
        self._free = OrderedDict.fromkeys(range(num_pages))  # The next to be taken comes first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def has_room(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count + sum(page in self._free for page in shared) <= len(self._free)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The `shared` pages and then `count` blank ones, or None and no change."""
        if not self.has_room(count, shared):
            return None
        for page in shared:
            self._free.pop(page, None)
        blank = [self._free.popitem(last=False)[0] for _ in range(count)]
        for page in blank:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]
        pages = [*shared, *blank]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Offers a page whose contents are final. The first page with a key stays its owner."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        # In reverse, so that a prefix loses its tail before its head.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                if page not in self._key_of:
                    self._free.move_to_end(page, last=False)
