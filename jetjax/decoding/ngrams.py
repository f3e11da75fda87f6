"""Looking up the end of a growing text in the text itself."""


class NGramIndex:
    """Each token is indexed once, so a lookup takes the same time however long the text is."""

    def __init__(self, min_n: int, max_n: int) -> None:
        self._sizes = range(max_n, min_n - 1, -1)
        self._follows: dict[tuple[int, ...], int] = {}  # Where the latest occurrence ends.
        self._indexed = 0

    def draft(self, tokens: list[int], length: int, count: int) -> list[int]:
        """Continues the first `length` tokens, which must extend those of the last call."""
        for end in range(self._indexed, length):
            for size in self._sizes:
                if size <= end:
                    self._follows[tuple(tokens[end - size : end])] = end
        self._indexed = length
        for size in self._sizes:
            if size < length and (
                start := self._follows.get(tuple(tokens[length - size : length]))
            ):
                # A match close to the end is taken to be a loop.
                return [tokens[start + index % (length - start)] for index in range(count)]
        return []
