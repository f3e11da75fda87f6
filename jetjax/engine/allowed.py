"""The table on the device that says which tokens each row of a draw may take."""

import numpy as np

from jetjax.engine import programs
from jetjax.engine.limits import Limits
from jetjax.engine.masks import Masks
from jetjax.model.config import ModelConfig
from jetjax.model.sharding import put
from pallas_kernels.remask import Allowed

type Bans = tuple[frozenset[int], ...]

NO_BANS: Bans = (frozenset(),)


class AllowedTable:
    """A row for each set of banned ids, then a row for each request with a grammar.

    All ban the mask id and ids that no token has. Masks are written in place. The table grows
    seldom and never shrinks, since every program of the draw is compiled for its shape.
    """

    def __init__(self, config: ModelConfig, limits: Limits) -> None:
        self._config, self._limits = config, limits
        self._ban_rows, self._mask_rows = 4, 0
        self._table: tuple[Bans, Allowed] | None = None

    def with_bans(self, bans: Bans) -> Allowed:
        if self._table is None or self._table[0] != bans:
            while self._ban_rows < len(bans):
                self._ban_rows *= 4
            config, rows = self._config, self._ban_rows + self._mask_rows
            table = np.zeros((rows, config.vocab_size), np.int8)
            table[: len(bans)] = config.drawable_ids()
            for row, banned in enumerate(bans):
                table[row, list(banned)] = 0
            self._table = (bans, put(table, self._limits.placement.sharding("allowed")))
        return self._table[1]

    def write(self, bans: Bans, masks: Masks) -> None:
        """The masks last until the table is asked for with other bans."""
        if not self._mask_rows:
            self._mask_rows, self._table = self._limits.most_masks, None
        table, self._table = self.with_bans(bans), None  # It is about to be donated.
        table = programs.programs(self._limits.placement).write_masks(table, masks.bits, len(bans))
        self._table = (bans, table)

    def free(self) -> None:
        """The next table has the same shape."""
        self._table = None
