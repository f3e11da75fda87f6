"""Deals sequences out to the data-parallel replicas, each with its own scheduler and pages."""

from collections import OrderedDict

from jetjax.engine.limits import Limits
from jetjax.engine.scheduler import Scheduler, Span
from jetjax.engine.sequence import Sequence


class Replicas[S: Sequence]:
    """A sequence is dealt only once a replica has a place for it, so none runs dry early."""

    def __init__(self, limits: Limits) -> None:
        self._max_sequences = limits.max_sequences
        self.schedulers = [
            Scheduler[S](
                num_pages=limits.num_pages,
                page_size=limits.page_size,
                max_sequences=limits.max_sequences,
                max_step_tokens=limits.max_step_tokens,
                prefix_cache=limits.prefix_cache,
            )
            for _ in range(limits.replicas)
        ]
        self.undealt: OrderedDict[S, None] = OrderedDict()

    def add(self, sequence: S) -> None:
        self.undealt[sequence] = None

    def remove(self, sequence: S) -> None:
        self.undealt.pop(sequence, None)
        self.schedulers[sequence.replica].remove(sequence)

    def clear(self) -> None:
        self.undealt = OrderedDict()
        for scheduler in self.schedulers:
            scheduler.clear()

    def schedule(self, speculation_tokens: int) -> list[list[Span[S]]]:
        """Each replica's spans."""
        if self.undealt:
            self._deal()
        return [scheduler.schedule(speculation_tokens) for scheduler in self.schedulers]

    def commit(self, spans: list[list[Span[S]]]) -> None:
        for scheduler, own in zip(self.schedulers, spans, strict=True):
            scheduler.commit(own)

    def _deal(self) -> None:
        """In runs, so that the samples of a prompt mostly stay together and share its pages."""
        loads = [len(scheduler.running) + len(scheduler.waiting) for scheduler in self.schedulers]
        even_share = -(-(sum(loads) + len(self.undealt)) // len(loads))
        for replica in sorted(range(len(loads)), key=loads.__getitem__):
            places = min(even_share, self._max_sequences) - loads[replica]
            for _ in range(min(places, len(self.undealt))):
                sequence, _ = self.undealt.popitem(last=False)
                sequence.replica = replica
                self.schedulers[replica].add(sequence)
