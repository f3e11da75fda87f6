"""Deals sequences out to the data-parallel replicas, each with its own scheduler and pages."""

from collections import OrderedDict
from collections.abc import Callable

from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.engine.scheduling.scheduler import Scheduler
from jetjax.engine.scheduling.sequence import Sequence
from jetjax.engine.scheduling.sliding import SlidingScheduler


class Replicas[S: Sequence]:
    """A sequence is dealt only once a replica has a place for it, so none runs dry early."""

    def __init__(self, config: ResolvedConfig, on_release: Callable[[S], None]) -> None:
        self._max_sequences = config.max_sequences
        kind = SlidingScheduler[S] if config.window else Scheduler[S]
        self.schedulers = [kind(config, on_release) for _ in range(config.replicas)]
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

    def deal(self) -> None:
        """Evens out the load in runs, so that a prompt's samples mostly share its pages."""
        loads = [len(scheduler.running) + len(scheduler.waiting) for scheduler in self.schedulers]
        even_share = -(-(sum(loads) + len(self.undealt)) // len(loads))
        for replica in sorted(range(len(loads)), key=loads.__getitem__):
            places = min(even_share, self._max_sequences) - loads[replica]
            for _ in range(min(places, len(self.undealt))):
                sequence, _ = self.undealt.popitem(last=False)
                sequence.replica = replica
                self.schedulers[replica].add(sequence)
