"""Sampler groups: the slots whose samplers differ only in their numbers, and share a program."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Array

from jetjax.decoding.reveal import SplitSampler
from jetjax.engine.request import Request
from jetjax.engine.sizing import ResolvedConfig
from jetjax.engine.state.mirror import SlotList, SlotMask
from jetjax.model.sharding import put


class Group:
    """Its sampler's numbers have an entry for every slot. The model's program never sees them."""

    def __init__(self, sampler: SplitSampler, block_length: int, config: ResolvedConfig) -> None:
        self.structure, self.block_length = sampler.kind[0], block_length
        self.needs_logits = sampler.needs_logits
        self._sharding = config.placement.sharding()
        self._leaves = [np.repeat(leaf[None], config.num_slots, axis=0) for leaf in sampler.leaves]
        self._on_device: tuple[Array, ...] | None = None

    def set_leaves(self, slot: int, sampler: SplitSampler) -> None:
        for table, leaf in zip(self._leaves, sampler.leaves, strict=True):
            if table[slot].tobytes() != leaf.tobytes():
                table[slot], self._on_device = leaf, None

    @property
    def leaves(self) -> tuple[Array, ...]:
        if self._on_device is None:
            self._on_device = tuple(put(table.copy(), self._sharding) for table in self._leaves)
        return self._on_device


class Groups:
    def __init__(self, config: ResolvedConfig) -> None:
        self._config = config
        self._numbers = itertools.count()
        self._groups: dict[Any, tuple[int, Group]] = {}
        self._number_of = np.full(config.num_slots, -1)

    def join(self, request: Request, occupied: SlotMask) -> None:
        sampler = request.task.sampler
        if (key := (sampler.kind, request.block_length)) not in self._groups:
            in_use = self._number_of[occupied]
            self._groups = {k: pair for k, pair in self._groups.items() if pair[0] in in_use}
            self._groups[key] = (next(self._numbers), Group(sampler, key[1], self._config))
        self._number_of[request.slot], group = self._groups[key]
        group.set_leaves(request.slot, sampler)

    def split(self, slots: SlotMask) -> Iterator[tuple[Group, SlotList]]:
        """Each group that has some of `slots`, with those."""
        for number, group in self._groups.values():
            if len(members := np.flatnonzero(slots & (self._number_of == number))):
                yield group, members
