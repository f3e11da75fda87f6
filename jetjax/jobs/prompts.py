"""A job's prompts. They get every check that needs no model, and then wait in a temporary file."""

import contextlib
import hashlib
import json
import logging
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jetjax import checks
from jetjax.config import GenerationConfig
from jetjax.jobs.layouts import Layout, item_config
from jetjax.sampling.cache_modes import replayable

logger = logging.getLogger("jetjax")


class Entry(NamedTuple):
    """One item of the input."""

    index: int  # type: ignore[assignment]
    place: str  # Such as "line 3" or "row 3".
    fields: dict[str, Any]
    prompt: Any
    settings: Mapping[str, Any]
    raw: bool
    tools: Sequence[Any]


class Shard(NamedTuple):
    """One of `count` parts of a job. Items are assigned in turn, so the parts are even."""

    number: int = 0
    count: int = 1  # type: ignore[assignment]


def require_replayable(config: GenerationConfig) -> None:
    """Refuses settings under which a job with `--for-replay` would write unusable lines."""
    if not replayable(config.cache):
        raise ValueError(
            f"--for-replay cannot be combined with cache={config.cache!r}, which replay refuses"
        )


class PromptFile:
    """Copies the input once, so the input may be a pipe, or be edited while the job runs."""

    def __init__(
        self,
        name: str,
        items: Iterable[tuple[str, Any]],
        base: GenerationConfig,
        layout: Layout | None = None,
        shard: Shard | None = None,
        *,
        for_replay: bool = False,
    ) -> None:
        self.name = name
        self.shard = shard
        self.samples = array("Q")  # The `n` of each entry, or 0 if it is another shard's.
        self._layout = layout or Layout()
        self._for_replay = for_replay
        self._copy = tempfile.TemporaryFile("w+", encoding="ascii")  # noqa: SIM115
        # The digest covers values and not bytes, so saving the file in another way keeps it.
        digest = hashlib.sha256()
        try:
            for place, item in items:
                entry, samples = self._checked(place, item, base)
                own = shard is None or entry.index % shard.count == shard.number
                self.samples.append(samples if own else 0)
                if own:
                    with self._copying():
                        self._copy.write(json.dumps(entry) + "\n")
                digest.update(json.dumps(entry.fields, sort_keys=True).encode())
            if not self.samples:
                raise ValueError("holds no prompts")
            with self._copying():
                self._copy.flush()
        except ValueError as error:
            self.close()
            raise ValueError(f"{name} {error}") from None
        self.digest = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.samples) - self.samples.count(0)

    def __iter__(self) -> Iterator[Entry]:
        self._copy.seek(0)
        return (Entry(*json.loads(line)) for line in self._copy)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Flushing may fail, but nobody reads the rest.
            self._copy.close()

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.close()
            raise OSError(
                f"cannot keep a copy of the prompts in {tempfile.gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder"
            ) from None

    def _checked(self, place: str, item: Any, base: GenerationConfig) -> tuple[Entry, int]:
        """The entry, and how many samples it asks for."""
        fields = {"prompt": item} if isinstance(item, str | list) else item
        try:
            if not isinstance(fields, dict):
                raise ValueError(f"expected an object or a string, not {json.dumps(fields):.60}")
            reading = self._layout.read(fields)
            config = item_config(base, reading.settings, reading.tools)
            if self._for_replay:
                require_replayable(config)
            samples = checks.whole_number("n", config.n, 1, 2**20)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        for note in reading.notes:
            logger.warning("%s %s: %s", self.name, place, note)
        entry = Entry(
            index=len(self.samples),
            place=place,
            fields=fields,
            prompt=reading.prompt,
            settings=reading.settings,
            raw=reading.raw,
            tools=reading.tools,
        )
        return entry, samples
