"""One sample of one prompt: its settings, where it ends, and its `Completion`."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jetjax.config import GenerationConfig
from jetjax.decoding.noise import stream_for_sample
from jetjax.decoding.outcome import MASKED
from jetjax.decoding.policies import Policy, first_block_start
from jetjax.decoding.reveal import SplitSampler
from jetjax.decoding.text import TextStream
from jetjax.engine.scheduling.sequence import Sequence
from jetjax.engine.state.fields import STOPS, Fields
from jetjax.model.tokenizer import Tokenizer
from jetjax.outputs import Completion, FinishReason, Update

if TYPE_CHECKING:  # Importing llguidance takes time, and most calls need none of it.
    from jetjax.decoding.grammar.compiled import Compiled

_STOP_FIELDS = Fields._fields[STOPS]


class Task(NamedTuple):
    """A checked prompt with its settings resolved, shared by all of its samples."""

    prompt_index: int
    prompt: list[int]
    config: GenerationConfig
    block_length: int
    num_steps: int
    confidence: int  # An index into CONFIDENCES.
    sampler: SplitSampler
    max_tokens: int  # The config's, or less where `max_length` comes first.
    stop_ids: frozenset[int]
    mask_id: int | None  # None for a causal model.
    tokenizer: Tokenizer | None
    policy: Policy
    needed_side: int = 0  # Positions after its block that its speculation cannot do without.
    grammar: "Compiled | None" = None

    @property
    def canvas_end(self) -> int:
        """Where its last block ends."""
        first = first_block_start(len(self.prompt), self.block_length, grid=self.policy.on_grid)
        end = len(self.prompt) + self.max_tokens
        return end + (first - end) % self.block_length

    @property
    def cache_positions(self) -> int:
        """The most positions that it will have in the cache."""
        return self.canvas_end - (self.mask_id is None) + self.needed_side


class Ending(NamedTuple):
    reason: FinishReason
    kept: int
    by_stop_token: bool = False
    text_end: int | None = None  # Where a stop string begins.


class Request(Sequence):
    """Tokens become final by one assignment, to `block_start` or to `ending`.

    All other state can be rebuilt from the final tokens, which is how `rewind` survives Ctrl-C.
    """

    def __init__(self, task: Task, sample_index: int, streaming: bool, every_step: bool) -> None:
        super().__init__(task.prompt, task.block_length, task.canvas_end, task.policy)
        self.task, self.sample_index, self.needed_side = task, sample_index, task.needed_side
        self.streaming, self.every_step = streaming, every_step
        self.ending: Ending | None = None
        self.features: dict[type, Any] = {}  # The state of each feature that it uses.
        # Under a grammar, only the grammar can tell a stop from text.
        self._stop_ids = frozenset() if task.grammar else task.stop_ids
        self._stop_strings = () if task.grammar else task.config.stop
        self._reported = (0, 0, False)  # Tokens, characters, and the end.
        self._searched = 0  # Final tokens that have been searched for an ending.
        self._restart_search()

    def settings(self) -> Fields:
        task, config = self.task, self.task.config
        assert config.seed is not None
        with np.errstate(over="ignore"):
            floats = np.array([config.temperature, config.top_p, config.repetition_penalty], "f4")
        temperature, top_p, penalty = floats.view(np.int32)
        stream = stream_for_sample(config.seed, self.sample_index)
        high, low = np.array(divmod(stream, 2**32), np.uint32).view(np.int32)
        earliest_stop = self.prompt_length + min(config.min_tokens, self.canvas_end)
        own = {
            "num_steps": task.num_steps,
            "mask_id": task.mask_id or 0,
            "causal": task.mask_id is None,
            "constrained": task.grammar is not None,
            "confidence": task.confidence,
            "temperature": temperature,
            "top_k": config.top_k,
            "top_p": top_p,
            "repetition_penalty": penalty,
            "stream_high": high,
            "stream_low": low,
            "earliest_stop": earliest_stop if config.min_tokens else 0,
        }
        stops = dict(zip(_STOP_FIELDS, sorted(self._stop_ids), strict=False))
        return super().settings()._replace(**own, **stops)

    @property
    def watched(self) -> bool:
        """Whether the host must look at each block as it ends. If not, the device finds the end."""
        stops = self._stop_strings or len(self._stop_ids) > len(_STOP_FIELDS)
        return self.streaming or bool(stops)

    @property
    def num_generated(self) -> int:
        """Tokens that are final."""
        if self.ending:
            return self.ending.kept
        return max(self.block_start - self.prompt_length, 0) if self.started else 0

    def final_ids(self) -> list[int]:
        """Those of the finished blocks, after the prompt."""
        return self.ids[self.prompt_length : self.block_start].tolist() if self.started else []

    def rewind(self) -> None:
        """Goes back to the start of the open block. The noise is fixed, so nothing is lost."""
        self._restart_search()
        if not self.started:
            return
        self.leave_slot()
        self.cached = 0
        self.forget_cache()
        if self.ending:
            return
        start, tokens = self.block_start, self.storage.tokens
        first = max(start, self.prompt_length)
        tokens[first:] = (MASKED, 0, 0, 0, False)
        self.step, self.masks = 0, start + self.block_length - first
        self.steps = tokens["step"][:first].max()

    def find_ending(self) -> None:
        """Searches the newly final tokens for a stop id, a stop string or the limit."""
        if self.ending or not self.started:
            return
        task, first = self.task, self.prompt_length
        final = min(self.num_generated, task.max_tokens)
        fresh = self.ids[first + self._searched : first + final].tolist()
        for kept, token in enumerate(fresh, self._searched + 1):
            # The text sees a stop id too, since a stop string may end with it.
            if self._text and self._text.push(token, may_stop=kept >= task.config.min_tokens):
                self.ending = Ending("stop", kept, token in self._stop_ids, self._text.stop_index)
            elif token in self._stop_ids:
                self.ending = Ending("stop", kept, by_stop_token=True)
            elif kept == task.max_tokens:
                self.ending = Ending("length", kept)
            if self.ending:
                return
        self._searched = final

    def abort(self) -> None:
        self.ending = self.ending or Ending("abort", self.num_generated)

    def report(self, updates: dict[object, Update]) -> None:
        """Adds what is new since the last report. If cut short, it can safely be called again."""
        tokens, characters, ended = self._reported
        if ended or (tokens == self.num_generated and not self.ending):
            return
        completion = self._completion() if self.ending else None
        text = completion.text if completion else self._text.safe_text() if self._text else ""
        updates[self, tokens] = Update(
            prompt_index=self.task.prompt_index,
            sample_index=self.sample_index,
            text=text[characters:],
            token_ids=self.ids[self.prompt_length :][tokens : self.num_generated].tolist(),
            completion=completion,
        )
        self._reported = (self.num_generated, len(text), completion is not None)

    def report_steps(self, updates: dict[object, Update], start: int, steps_before: int) -> None:
        """Adds the unfinished states that the block at `start` has had since `steps_before`."""
        block = self.storage.tokens[max(start, self.prompt_length) : start + self.block_length]
        for step in range(steps_before + 1, self.steps + 1):
            state = [
                token if token >= 0 and at <= step else None
                for token, _, _, at, _ in block.tolist()
            ]
            if None in state and not self.ending:
                updates[self, start, step] = Update(
                    prompt_index=self.task.prompt_index,
                    sample_index=self.sample_index,
                    text="",
                    token_ids=[],
                    block=state,
                )

    def _restart_search(self) -> None:
        task, self._searched = self.task, 0
        self._text: TextStream | None = None
        if task.tokenizer is not None and (self.streaming or self._stop_strings):
            self._text = TextStream(task.tokenizer, self._stop_strings)

    def _completion(self) -> Completion:
        assert self.ending
        task, (reason, kept, by_stop_token, text_end) = self.task, self.ending
        end = self.prompt_length + kept
        tokens = self.storage.tokens[self.prompt_length : end]
        cut = self.storage.tokens[end : self.block_start]
        ids, text, token_texts = tokens["id"].tolist(), "", []
        if task.tokenizer is not None:
            decoder = task.grammar.vocabulary if task.grammar else task.tokenizer
            text = decoder.text(ids[: kept - by_stop_token])
            token_texts = task.tokenizer.token_texts(ids)
        return Completion(
            prompt_index=task.prompt_index,
            sample_index=self.sample_index,
            text=text[:text_end],
            finish_reason=reason,
            forward_passes=self.passes if task.config.speculation else self.steps,
            prompt_token_ids=list(task.prompt),
            token_ids=ids,
            logprobs=tokens["logprob"].tolist(),
            entropies=tokens["entropy"].tolist(),
            steps=tokens["step"].tolist(),
            cut_token_ids=cut["id"].tolist(),
            cut_steps=cut["step"].tolist(),
            config=task.config,
            token_texts=token_texts,
            forced=tokens["forced"].astype(bool).tolist(),
        )
