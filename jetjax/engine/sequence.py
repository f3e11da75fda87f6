"""What the scheduler knows of a request: its tokens, and how many of them are in the cache."""

import hashlib
from array import array

from jetjax.decoding.policies import Policy, Window, first_block_start


class Sequence:
    """Tokens before `block_start` are final. The block that follows is being denoised."""

    def __init__(
        self, prompt: list[int], block_length: int, canvas_end: int, policy: Policy
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.block_length = block_length
        self.canvas_end = canvas_end
        self.policy = policy
        self.block_start = first_block_start(len(prompt), block_length, grid=policy.on_grid)
        self.step = 0  # Steps taken in the current block.
        self.replica = 0
        self.needed_side = 0  # Side tokens that its next draw cannot do without. See `Span`.
        self.speculates = False
        self._page_keys: list[bytes] = []
        self.forget_cache()

    def forget_cache(self) -> None:
        self.pages: list[int] = []
        self.cached = 0  # Positions whose keys and values are final, at least for this block.
        self.published = 0  # Pages that have been offered for sharing.

    def void_pass(self) -> None:
        """Disowns its part of a pass that has started: a `Plan` knows it by its list of pages."""
        self.pages = list(self.pages)

    @property
    def window(self) -> Window:
        return self.policy.window(self, self.block_start, self.step)

    @property
    def upcoming(self) -> Window | None:
        """What the next pass to be scheduled is to run, if anything."""
        return self.window

    def propose(self, most: int) -> int:
        """How many side tokens a sequence that `speculates` wants, of the `most` on offer."""
        return 0

    def pages_within(self, final_tokens: int, page_size: int) -> int:
        """How many pages depend on the first `final_tokens` tokens alone."""
        if not self.policy.exact:
            return 0
        return (final_tokens - final_tokens % self.block_length) // page_size

    def page_key(self, index: int, page_size: int) -> bytes:
        """Covers the block length and every token through the last block that touches the page."""
        keys = self._page_keys
        while len(keys) <= index:
            start = len(keys) * page_size
            end = start + page_size + -(start + page_size) % self.block_length
            parent = keys[-1] if keys else self.block_length.to_bytes(16)
            content = parent + array("i", self.tokens[start:end]).tobytes()
            keys.append(hashlib.blake2b(content, digest_size=16).digest())
        return keys[index]
