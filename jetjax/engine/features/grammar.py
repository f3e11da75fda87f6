"""Grammars in a step: a mask for each frontier before the draw, and a correction after it."""

import numpy as np
from jaxtyping import UInt32

from jetjax.engine.features.cursor import Cursor, written
from jetjax.engine.features.feature import Feature, Parts
from jetjax.engine.programs.buckets import next_power_of_two
from jetjax.engine.request import Ending, Request
from jetjax.engine.sampling_runner import FEWEST_MASKS, Step
from jetjax.engine.state.mirror import Report
from jetjax.engine.state.slots import frontier_row

# A corrected request loses its part of the pass in flight. Past this share of the requests, an
# idle device costs less. A CPU has nothing to overlap with, and so always waits.
WORTH_WAITING = {"cpu": 0.0, "gpu": 0.25}


class Grammars(Feature):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._bits: UInt32[np.ndarray, "rows words"] = np.zeros((0, 0), np.uint32)
        self._drawing = 1
        self.reset_estimates()

    def reset_estimates(self) -> None:
        self._corrected = 0.0  # The share of drawing requests: a moving average.

    def attach(self, request: Request) -> Cursor | None:
        return Cursor(request) if request.task.grammar else None

    def before_draw(self, step: Step) -> None:
        """Computes the masks while the device runs the pass."""
        from jetjax.decoding.grammar.matcher import fill_masks

        if not (requests := self.requests(drawing := step.drawing)):
            return
        vocabulary = requests[0].features[self].grammar.vocabulary
        size = max(next_power_of_two(len(requests)), FEWEST_MASKS)
        if len(self._bits) < size:
            self._bits = np.zeros((size, vocabulary.words), np.uint32)
        bits = self._bits[:size]  # The last draw has been read, so the device is done with them.
        fill_masks([request.features[self].matcher for request in requests], bits)
        rows = [frontier_row(request.slot) for request in requests]
        word, bit = divmod(vocabulary.end, 32)
        for row in np.flatnonzero(bits[: len(requests), word] >> bit & 1).tolist():
            bits[row, word] ^= np.uint32(1 << bit)
            self._allow_ending(requests[row], bits[row])
        self.parts.runner.write_allowed(rows, bits)

        on_cpu = self.parts.runner.config.placement.device.platform == "cpu"
        step.read_first |= self._corrected >= WORTH_WAITING["cpu" if on_cpu else "gpu"]
        self._corrected, self._drawing = 0.9 * self._corrected, int(drawing.sum())

    def read(self, report: Report) -> Report:
        """Takes its requests' steps itself, so that no invalid token is ever final."""
        mirror, own = self.parts.planner.mirror, self.slots[report.slots]
        tokens = report.tokens[own]
        figures = tokens[..., 1:3].view(np.float32).tolist()
        for request, block, drawn in zip(
            mirror.requests[report.slots[own]], tokens.tolist(), figures, strict=True
        ):
            revealed = [
                (entry[0], *pair) for entry, pair in zip(block, drawn, strict=True) if entry[3]
            ]
            start = request.block_start
            if request.features[self].take_step(request, revealed):
                self._corrected += 0.1 / self._drawing
                mirror.rewrite(request, start)
            if request.ending:
                mirror.fields.done[request.slot] = True
        return report.select(~own)

    def _allow_ending(self, request: Request, bits: UInt32[np.ndarray, "words"]) -> None:
        """Sets the stop ids' bits for a matcher that can end. One that has failed ends here."""
        cursor, outputs = request.features[self], self.parts.outputs
        try:
            cursor.matcher.require_sound()
        except ValueError as error:
            cursor.grammar.renew()
            outputs.fail(request, ValueError(f"prompt {request.task.prompt_index}: {error}"))
            return
        stops = np.zeros_like(bits)
        for token in request.task.stop_ids:
            stops[token // 32] |= 1 << token % 32
        bits &= ~stops
        # The grammar outranks `min_tokens`.
        if written(request) >= request.task.config.min_tokens or not bits.any():
            bits |= stops
        if not bits.any():
            request.ending = Ending("stop", written(request))
            outputs.deliver(request)
