"""What reaches the host only for sequences that ask: `top_logprobs`, `trace` and `records`."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Int32

from jetjax.config import MOST_TOP_LOGPROBS
from jetjax.engine.fields import SlotFields
from jetjax.engine.hooks import Correction, Hook
from jetjax.engine.request import ProcessedRequest
from jetjax.engine.sequence import Sequence
from jetjax.engine.slots import Batch, Report
from jetjax.engine.step.sample import SCORED, ScoredRows
from jetjax.engine.step.state import LogitRows, SampleTable
from jetjax.model.shards import Shards
from jetjax.runtime.program import program
from jetjax.sampling.outcome import MASKED
from pallas_kernels.invariance import row_sum
from pallas_kernels.remask import Allowed, Samples

_TRACED = [Samples._fields.index(name) for name in ("top_token", "top_probability", "entropy")]
_GROUP = 128  # Logits that are kept or dropped together in the first round of `_top`.


class SamplerRecordsHook(Hook):
    """Keeps each step's `Decision.record`. A step that is repeated overwrites its record."""

    def applies_to(self, request: ProcessedRequest) -> bool:
        return request.sampler.traced.keeps_records

    def read(self, report: Report) -> list[Correction]:
        if report.sampler_records is not None:
            for member, slot in enumerate(report.slots.tolist()):
                record = jax.tree.map(operator.itemgetter(member), report.sampler_records)
                step = self.table.fields.total_steps.item(slot)
                self.table.sequences[slot].history.sampler_records[step] = record
        return []


class RecordingHook(Hook):
    """Gathers the statistics for `top_logprobs` and `trace`."""

    def applies_to(self, request: ProcessedRequest) -> bool:
        return bool(request.config.top_logprobs or request.config.trace)

    def before_sampling(self, batch: Batch) -> list[Correction]:
        self._unread: list[Float[Array, "rows statistics"]] = []
        self._statistics: dict[int, list[float]] = {}  # By row of logits.
        running = self.sequences(batch.sampling)
        self._wants_top = any(sequence.request.config.top_logprobs for _, sequence in running)
        return []

    def after_sampling(self, batch: Batch, rows: range) -> None:
        runner, config = self.runner, self.runner.config
        own = (batch.sampling & self.slots).reshape(config.replicas, -1)
        wanted = [
            np.flatnonzero(flags.repeat(counts)[rows.start : rows.stop])
            for flags, counts in zip(own, batch.spans.rows, strict=True)
        ]
        if not any(map(len, wanted)):
            return
        padded = [np.pad(each, (0, len(rows) - len(each)), constant_values=-1) for each in wanted]
        index = runner.upload(np.concatenate(padded, dtype=np.int32), "rows")
        shard_size = runner.model.vocab_size // config.placement.shards.tensor
        count = min(MOST_TOP_LOGPROBS, shard_size) if self._wants_top else 0
        state, logits = runner.state, self.sampling_runner.logits
        statistics = runner.run(
            gather_statistics, state.samples, logits, state.allowed, index, count
        )
        statistics.copy_to_host_async()
        self._unread.append(statistics)

    def read(self, report: Report) -> list[Correction]:
        while self._unread:
            table = np.asarray(self._unread.pop())
            self._statistics |= {int(row): rest for row, *rest in table[table[:, 0] >= 0].tolist()}
        own = report.select(self.slots[report.slots])
        for sequence, block in zip(
            self.table.sequences[own.slots], own.token_fields.tolist(), strict=True
        ):
            self._record(sequence, block)
        return []

    def _record(self, sequence: Sequence, block: list[tuple[int, float, float, int, int]]) -> None:
        config, history = sequence.request.config, sequence.history
        progress, ids = self.table.progress(sequence), self.table.token_ids(sequence)
        start, own = progress.block_start, self.table.array[:, self.table.slot_of(sequence)]
        shown_end = start + SlotFields(*own).shown_end((ids[start:] == MASKED).argmax())
        for position, (token, _, _, step, row) in enumerate(block, start):
            if step and token != MASKED and config.top_logprobs:
                pairs = self._statistics[row][len(_TRACED) :]
                best = list(zip(map(int, pairs[::2]), pairs[1::2], strict=True))
                best = [pair for pair in best if pair[1] > -np.inf]
                history.top_logprobs[position] = best[: config.top_logprobs]
            # Past a causal model's drafts, the report has positions that no step has reached.
            shown = step or (not sequence.cache_mode.causal and position < shown_end)
            if config.trace and shown and ids[position] == MASKED:
                history.trace[position, progress.block_step] = self._statistics[row][: len(_TRACED)]


@program("", SCORED, "allowed", "rows")
def gather_statistics(
    shards: Shards,
    samples: SampleTable,
    scored: ScoredRows,
    allowed: Allowed,
    index: Int32[Array, "chosen"],
    count: int,
) -> Float[Array, "gathered statistics"]:
    """For each row at `index`: its number, its trace, and `count` ids with log-probabilities."""
    table, axes = scored.rows[index], shards.axes("tensor")
    row = jnp.where(index >= 0, LogitRows(*table.T).row, -1)
    columns = [row[:, None].astype(jnp.float32), samples[np.array(_TRACED)][:, row].T]
    if count:
        logits = scored.logits[index]
        logits -= lax.pmax(logits.max(axis=1, keepdims=True), axes)
        logits *= LogitRows.settings(table).inverse_temperature[:, None]
        total = shards.sum(row_sum(jnp.exp(logits)), "tensor")
        values, ids = _top(jnp.where(allowed[:1] != 0, logits, -jnp.inf), count)
        ids += shards.index("tensor") * logits.shape[1]
        values, ids = shards.gather((values, ids), "tensor", axis=1)
        values, best = lax.top_k(values, min(MOST_TOP_LOGPROBS, values.shape[1]))
        pairs = (
            jnp.take_along_axis(ids, best, axis=1).astype(jnp.float32),
            values - jnp.log(total),
        )
        columns.append(jnp.stack(pairs, axis=2).reshape(len(row), -1))
    return shards.gather(jnp.concatenate(columns, axis=1), "data")


def _top(
    values: Float[Array, "rows n"], count: int
) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
    """`lax.top_k` sorts its input, so this gives it only the groups with the highest maxima."""
    padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % _GROUP)), constant_values=-jnp.inf)
    groups = padded.reshape(len(values), -1, _GROUP)
    _, best = lax.top_k(groups.max(axis=2), min(count, groups.shape[1]))
    kept = jnp.take_along_axis(groups, best[..., None], axis=1).reshape(len(values), -1)
    top, place = lax.top_k(kept, count)
    return top, jnp.take_along_axis(best, place // _GROUP, axis=1) * _GROUP + place % _GROUP
