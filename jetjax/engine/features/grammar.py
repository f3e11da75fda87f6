"""Grammars in a step: a mask for each frontier before the draw, and a correction after it."""

import numpy as np
from jaxtyping import UInt32

from jetjax.decoding.grammar.cursor import Cursor, Token, closing_token
from jetjax.engine.features.feature import Feature
from jetjax.engine.programs.buckets import next_power_of_two
from jetjax.engine.request import Ending, Request
from jetjax.engine.sampling_runner import FEWEST_MASKS, Step
from jetjax.engine.state.fields import REPORTED
from jetjax.engine.state.mirror import Report
from jetjax.engine.state.slots import frontier_row

# A corrected request loses its part of the pass in flight. Past this share of the requests, an
# idle device costs less. A CPU has nothing to overlap with, and so always waits.
WORTH_WAITING = {"cpu": 0.0, "gpu": 0.25}


class Grammars(Feature):
    _bits: UInt32[np.ndarray, "rows words"] = np.zeros((0, 0), np.uint32)
    _drawing = 1

    def reset_estimates(self) -> None:
        self._corrected = 0.0  # The share of drawing requests: a moving average.

    def attach(self, request: Request) -> Cursor | None:
        task = request.task
        if not task.grammar or not task.tokenizer or request.ending:
            return None
        closing = closing_token(task.prompt, task.tokenizer.eos_token_id, task.stop_ids)
        limits = (task.config, task.max_tokens, task.stop_ids, closing)
        cursor = Cursor(task.grammar, *limits, request.final_ids())
        _write(request, cursor, cursor.take([]))
        return cursor

    def before_draw(self, step: Step) -> None:
        """Computes the masks while the device runs the pass."""
        from jetjax.decoding.grammar.matcher import fill_masks

        if not (requests := self.requests(drawing := step.drawing)):
            return
        vocabulary = self.state(requests[0]).grammar.vocabulary
        size = max(next_power_of_two(len(requests)), FEWEST_MASKS)
        if len(self._bits) < size:
            self._bits = np.zeros((size, vocabulary.words), np.uint32)
        bits = self._bits[:size]  # The last draw has been read, so the device is done with them.
        fill_masks([self.state(request).matcher for request in requests], bits)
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
        blocks = report.tokens[own].view(REPORTED)[..., 0].tolist()
        for request, block in zip(mirror.requests[report.slots[own]], blocks, strict=True):
            revealed = [Token(*drawn) for *drawn, step in block if step]
            start, kept = request.block_start, self.state(request).take(revealed)
            request.step, request.steps = request.step + 1, request.steps + 1
            _write(request, self.state(request), kept)
            if [token.id for token in kept] != [token.id for token in revealed]:
                self._corrected += 0.1 / self._drawing
                mirror.rewrite(request, start)
            mirror.fields.done[request.slot] = bool(request.ending)
        return report.select(~own)

    def _allow_ending(self, request: Request, bits: UInt32[np.ndarray, "words"]) -> None:
        try:
            self.state(request).allow_ending(bits)
        except ValueError as error:
            failure = ValueError(f"prompt {request.task.prompt_index}: {error}")
            self.parts.outputs.fail(request, failure)
        else:
            _write(request, self.state(request), [])
            if request.ending:
                self.parts.outputs.deliver(request)


def _write(request: Request, cursor: Cursor, tokens: list[Token]) -> None:
    """Brings the request up to its cursor. A forced token shares the step before it."""
    end, length = request.prompt_length + cursor.length, request.block_length
    for position, (*drawn, forced) in enumerate(tokens, end - len(tokens)):
        request.storage.tokens[position] = (*drawn, request.steps, forced)
    if cursor.finish_reason:
        request.ending = Ending(cursor.finish_reason, cursor.length, cursor.by_stop_token)
    elif tokens:
        if (start := end - (end - request.block_start) % length) > request.block_start:
            request.block_start, request.step = start, 0
        request.masks = start + length - end
