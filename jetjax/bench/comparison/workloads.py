"""The workloads of the comparison, and how their engines share a card's memory."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jetjax.bench.workloads import SDAR_30B, Workload
from jetjax.config import EngineConfig
from jetjax.model.config import ModelConfig
from jetjax.model.weights import count_weights

_MAX_LENGTH = 4096
_SPARE_PAGES = 1.125  # The cache's size, relative to what the largest workload fills.
_WORKING_BYTES = 6e9  # What an engine may take beyond its weights and its cache.
_GREEDY = {"temperature": 0.0}
_TOP_P = {"temperature": 0.7, "top_p": 0.9}
_NUCLEUS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
_BLOCKS_OF_32 = _GREEDY | {"block_length": 32, "denoising_steps": 8}
_FOCUS = _BLOCKS_OF_32 | {"cache": "focus"}
_MOE = SDAR_30B | {"num_hidden_layers": 24}  # Half of the layers, so that both engines fit.


def _workload(requests: int, prompt: int, new: int, settings: Any, **more: Any) -> Workload:
    settings = {"block_length": 4, "denoising_steps": 4, "n": 1} | settings
    return Workload(requests, (prompt, prompt), (new, new), settings, **more)


WORKLOADS = {
    "greedy": _workload(128, 256, 512, _GREEDY),
    "batch": _workload(128, 256, 512, {}),
    "top-p": _workload(128, 256, 128, _TOP_P),
    "nucleus": _workload(128, 256, 128, _NUCLEUS),
    "single": _workload(1, 256, 256, _GREEDY),
    "single-top-p": _workload(1, 256, 256, _TOP_P),
    "8": _workload(8, 256, 256, _GREEDY),
    "32": _workload(32, 256, 256, _GREEDY),
    "long": _workload(64, 2048, 256, _GREEDY),
    "rollouts": _workload(8, 2048, 256, {"n": 16}),
    "block-32": _workload(64, 256, 256, _BLOCKS_OF_32),
    "single-block-32": _workload(1, 256, 512, _BLOCKS_OF_32),
    "moe-greedy": _workload(128, 256, 512, _GREEDY, model=_MOE),
    "moe-single": _workload(1, 256, 256, _GREEDY, model=_MOE),
    # LMDeploy has no such mode, and runs these two as `block-32`. Trained weights reveal mostly
    # from the left, which the second one imitates.
    "focus-32": _workload(64, 256, 256, _FOCUS),
    "focus-32-in-order": _workload(64, 256, 256, _FOCUS | {"sampler": "sequential"}),
    "fp8-nucleus": _workload(128, 256, 128, _NUCLEUS, quantize="fp8"),
    "fp8-single": _workload(1, 256, 256, _GREEDY, quantize="fp8"),
}


def is_exact(workload: Workload) -> bool:
    """Whether a workload counts towards the mean, because it approximates nothing."""
    return not workload.quantize and "cache" not in workload.settings


class Setup(NamedTuple):
    """What an engine is started with. LMDeploy fixes its blocks and steps at that point."""

    model: dict[str, Any]  # The values of a config.json.
    float8: bool  # For both the weights and the cache.
    block_length: int
    denoising_steps: int


@dataclasses.dataclass
class Group:
    """The workloads that one process of each engine runs."""

    setup: Setup
    workloads: dict[str, Workload]

    @property
    def limits(self) -> dict[str, int]:
        workloads = self.workloads.values()
        context = ModelConfig.from_dict(self.setup.model).max_position_embeddings
        return {
            "max_sequences": max(each.requests * each.settings["n"] for each in workloads),
            "max_length": min(_MAX_LENGTH, context),
            "num_pages": max(int(_SPARE_PAGES * max(map(_pages_of, workloads))), 64),
        }

    @property
    def process_bytes(self) -> float:
        """An estimate of one engine's memory on the card."""
        model = ModelConfig.from_dict(self.setup.model)
        weights, itemsize = count_weights(model), 1 if self.setup.float8 else 2
        unquantized = 2 * model.vocab_size * model.hidden_size  # The embedding and the head.
        cache = self.limits["num_pages"] * EngineConfig.page_size * model.cache_values_per_token
        return itemsize * (weights - unquantized + cache) + 2 * unquantized + _WORKING_BYTES


def groups_of(workloads: Mapping[str, Workload]) -> list[Group]:
    groups: dict[str, Group] = {}
    for name, workload in workloads.items():
        blocks = (workload.settings[key] for key in ("block_length", "denoising_steps"))
        setup = Setup(workload.model, workload.quantize == "fp8", *blocks)
        groups.setdefault(repr(setup), Group(setup, {})).workloads[name] = workload
    return list(groups.values())


def rounds_of(groups: Iterable[Group], room: float) -> list[list[Group]]:
    """Packs groups into rounds that run one after another. `room` is one engine's bytes."""
    rounds: list[list[Group]] = []
    for group in groups:
        for others in rounds:
            if sum(each.process_bytes for each in (*others, group)) <= room:
                others.append(group)
                break
        else:
            rounds.append([group])
    return rounds


def _pages_of(workload: Workload) -> int:
    """The pages that a workload fills, if the samples of a prompt share that prompt's pages."""
    size, samples = EngineConfig.page_size, workload.settings["n"]
    shared, rest = divmod(workload.prompt_tokens[1], size)
    own = -(-(rest + workload.new_tokens[1]) // size) + (samples > 1)
    return workload.requests * (shared + samples * own)
