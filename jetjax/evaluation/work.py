"""What an evaluation has cost, and what it had to cut."""

import collections
import dataclasses
import logging
from typing import Any

logger = logging.getLogger("jetjax")


@dataclasses.dataclass
class TaskWork:
    answers: int = 0
    tokens: int = 0
    forward_passes: int = 0  # Summed over the answers.


@dataclasses.dataclass
class Work:
    """Seconds include compiling. Answers from the harness's cache cost nothing."""

    by_task: dict[str, TaskWork] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(TaskWork)
    )
    generating_seconds: float = 0
    scoring_seconds: float = 0
    scoring_passes: int = 0
    scoring_tokens: int = 0  # That those passes ran, masks too.
    notices: list[str] = dataclasses.field(default_factory=list)

    @property
    def tokens_per_second(self) -> float:
        """The speed of generation. Tasks share the engine's passes, and so this figure."""
        return sum(task.tokens for task in self.by_task.values()) / (self.generating_seconds or 1)

    def notify(self, count: int, total: int, what: str) -> None:
        """Logs what happened to `count` requests, and keeps that for the results."""
        if count:
            self.notices.append(f"{count:,} of {total:,} {what}")
            logger.warning("%s", self.notices[-1])

    def to_dict(self) -> dict[str, Any]:
        by_task = {name: dataclasses.asdict(task) for name, task in self.by_task.items()}
        figures = {"by_task": by_task, "tokens_per_second": self.tokens_per_second}
        return vars(self) | figures | {"notices": list(self.notices)}
