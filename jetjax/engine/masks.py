"""The grammars' side of a step: the mask at each frontier, and whether to wait for the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt32

from jetjax.engine.constrained import ConstrainedRequest
from jetjax.engine.limits import Limits, next_power_of_two
from jetjax.engine.request import Request, set_bits

# A request that diverges loses its part of the pass under way. Past this share of the requests,
# an idle device costs less. A CPU has nothing to overlap with, and so always waits.
WORTH_WAITING = {"cpu": 0.0, "gpu": 0.25}


class Masks(NamedTuple):
    requests: Sequence[Request]
    bits: UInt32[np.ndarray, "rows words"]  # A row for each, then padding.


class Masker:
    def __init__(self, limits: Limits) -> None:
        self._capacity = limits.most_masks
        on_cpu = limits.placement.device.platform == "cpu"
        self._threshold = WORTH_WAITING["cpu" if on_cpu else "gpu"]
        self._bits: UInt32[np.ndarray, "rows words"] | None = None
        self.diverging = 0.0  # The share of drawing requests: a moving average.

    @property
    def waits(self) -> bool:
        return self.diverging >= self._threshold

    def record(self, constrained: Sequence[ConstrainedRequest], drawing: int) -> None:
        share = sum(request.diverged for request in constrained) / drawing
        self.diverging += 0.1 * (share - self.diverging)

    def masks(
        self, requests: Sequence[ConstrainedRequest]
    ) -> tuple[Masks, dict[ConstrainedRequest, ValueError | None]]:
        """Also returns the requests with nothing to draw: each is finished, or has an error.

        The bits are overwritten by the next call, so the draw must have been read by then.
        """
        from jetjax.decoding.grammar.matcher import fill_masks

        vocabulary = requests[0].grammar.vocabulary
        if self._bits is None:
            self._bits = np.zeros((self._capacity, vocabulary.words), np.uint32)
        bits = self._bits[: min(max(next_power_of_two(len(requests)), 32), self._capacity)]
        fill_masks([request.matcher for request in requests], bits)
        stuck: dict[ConstrainedRequest, ValueError | None] = {}
        word, bit = divmod(vocabulary.end, 32)
        for row in np.flatnonzero(bits[: len(requests), word] >> bit & 1).tolist():
            request = requests[row]
            bits[row, word] ^= np.uint32(1 << bit)
            if error := _error_of(request):
                stuck[request] = error
            elif not _set_stops(request, bits[row]):
                stuck[request] = None
        return Masks(requests, bits), stuck


def _error_of(request: ConstrainedRequest) -> ValueError | None:
    try:
        request.matcher.require_sound()
    except ValueError as error:
        request.grammar.renew()
        return ValueError(f"prompt {request.task.prompt_index}: {error}")
    return None


def _set_stops(request: ConstrainedRequest, row: UInt32[np.ndarray, "words"]) -> bool:
    """For an output that can end. Says whether that leaves any token to draw."""
    flags = bytearray(row.nbytes)
    set_bits(flags, request.task.stop_ids)
    stops = np.frombuffer(flags, np.uint32)
    row &= ~stops
    if request.may_stop or not row.any():  # The grammar outranks `min_tokens`.
        row |= stops
    return bool(row.any())
