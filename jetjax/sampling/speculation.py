"""The settings of each method of speculation, and the models that it suits."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jetjax import checks
from jetjax.model.config import MAX_BLOCK_LENGTH, ModelConfig
from jetjax.sampling.cache_modes import WHOLE_CANVAS

_LONGEST_DRAFT = 511  # With the token before it, a draft's logits fit in `MAX_LOGIT_ROWS`.
_LONGEST_VERIFIED_BLOCK = MAX_BLOCK_LENGTH // 4  # A verifying pass holds the block three times.
CHEAP_TOKENS = 128  # On a GPU, a pass of this size takes little longer than the smallest.
_USUAL_BRANCHES = 15  # More would gain little, and each one reads the sequence's keys again.


def _check_count(method: Any, name: str, low: int, high: int) -> None:
    object.__setattr__(method, name, checks.whole_number(name, getattr(method, name), low, high))


@dataclasses.dataclass(frozen=True, kw_only=True)
class NGram:
    """For causal models: drafts what followed the latest tokens when they last occurred.

    It looks for the last `max_n` tokens, then for fewer, down to `min_n`. The output is unchanged.
    """

    min_n: int = 2
    max_n: int = 4
    num_tokens: int = 7

    def __post_init__(self) -> None:
        _check_count(self, "min_n", 1, 16)
        _check_count(self, "max_n", 1, 16)
        _check_count(self, "num_tokens", 1, _LONGEST_DRAFT)
        if self.min_n > self.max_n:
            raise ValueError(f"min_n ({self.min_n}) exceeds max_n ({self.max_n})")


@dataclasses.dataclass(frozen=True)
class Drafter:
    """For causal models: drafts with a function of your own. The output is unchanged.

    `draft(token_ids, count)` gets the prompt and the output so far, and returns up to `count` ids.
    """

    draft: Callable[[list[int], int], Sequence[int]]
    num_tokens: int = dataclasses.field(default=7, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.draft):
            raise ValueError(
                f"draft must be a function of token ids and a count, not {self.draft!r:.80}"
            )
        _check_count(self, "num_tokens", 1, _LONGEST_DRAFT)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lookahead:
    """For block diffusion: runs up to `branches` guesses of the block's next states in each pass.

    A guess is used only if the sampler really arrives there, so the output is unchanged. A guess
    that ends the block also runs the next block's masks, and counts as two. With None, there are
    up to 15 branches, as far as the whole pass stays within 128 tokens.
    """

    branches: int | None = None

    def __post_init__(self) -> None:
        if self.branches is not None:
            _check_count(self, "branches", 1, 32)

    def branches_for(self, block_length: int) -> int:
        """The most branches that a pass runs beside a block of this length."""
        return self.branches or min(max(CHEAP_TOKENS // block_length - 1, 0), _USUAL_BRANCHES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfVerify:
    """For SDAR: checks a step's samples against the same model read left to right, as S2D2 does.

    A step takes a second pass for this if its sampler would leave `min_span` or more of the block's
    first run of masks. This changes the distribution of the output.
    """

    min_span: int = 2

    def __post_init__(self) -> None:
        _check_count(self, "min_span", 0, MAX_BLOCK_LENGTH)


@dataclasses.dataclass(frozen=True)
class SelfDraft:
    """For Nemotron: drafts a block by diffusion, and verifies it in a causal pass.

    The output is that of `block_length=1`. A pass fills the draft's most confident mask and all
    that reach `threshold`, so with 0 a draft takes one pass. `adapter` uses the checkpoint's
    draft-only LoRA, if it has one.
    """

    threshold: float = 0.0
    adapter: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "threshold", checks.real_number("threshold", self.threshold, 0, 1))
        object.__setattr__(self, "adapter", checks.flag("adapter", self.adapter))


type Method = NGram | Drafter | Lookahead | SelfVerify | SelfDraft
METHODS = (NGram, Drafter, Lookahead, SelfVerify, SelfDraft)
BY_NAME: dict[str, Method] = {
    "ngram": NGram(),
    "lookahead": Lookahead(),
    "self_verify": SelfVerify(),
    "self_draft": SelfDraft(),
}
NO_METHOD = "none"  # In the server and on the command line, where a default may have to be refused.


def check_method(name: str, value: Any) -> Method:
    if isinstance(value, str):
        return BY_NAME[checks.one_of(name, value, BY_NAME)]
    if isinstance(value, type) and issubclass(value, METHODS):
        raise ValueError(f"{name} must be an instance, such as {value.__name__}(...), not a class")
    if not isinstance(value, METHODS):
        raise ValueError(
            f"{name} must be one of jetjax.speculation's NGram(), Lookahead(), SelfVerify(), "
            f"SelfDraft() or Drafter(function), not {value!r:.80}"
        )
    return value


def name_of(method: Method) -> str:
    return next(kind.__name__ for kind in METHODS if isinstance(method, kind))


def require_suited(method: Method, model: ModelConfig, cache: str, block_length: int) -> None:
    if problem := why_unsuited(method, model, cache, block_length):
        raise ValueError(
            f"speculation={name_of(method)} does not apply to model_type {model.model_type!r}: "
            f"{problem}"
        )


def why_unsuited(method: Method, model: ModelConfig, cache: str, block_length: int) -> str:
    """Why the method cannot run with this model and these settings, or "" if it can."""
    problem = ""
    if model.gemma:
        problem = "each step depends on the probabilities of the one before"
    elif isinstance(method, SelfDraft):
        if not model.seeded:
            problem = "it needs a model that also decodes causally, as Nemotron-Labs-Diffusion does"
        elif not 1 < block_length <= _LONGEST_DRAFT + 1:
            problem = f"it takes a block_length from 2 to {_LONGEST_DRAFT + 1}, not {block_length}"
    elif isinstance(method, NGram | Drafter):
        if model.seeded and block_length > 1:
            problem = "it is for autoregressive decoding, which needs block_length=1"
        elif not model.decodes_causally(block_length):
            problem = "it is for causal models. Block diffusion takes Lookahead"
    elif model.seeded:
        problem = "its blocks' first tokens come from a causal pass. It takes SelfDraft"
    elif model.causal:
        problem = "it is for block diffusion. A causal model takes NGram or a Drafter"
    elif model.family.shifted and not model.full_attention:
        problem = "each position is read off the one before it, so states cannot branch"
    elif cache == "focus":
        problem = (
            "under cache='focus' a step reads keys from earlier steps, so states cannot branch"
        )
    elif isinstance(method, Lookahead):
        if cache in WHOLE_CANVAS:
            problem = f"under cache={cache!r} a block sees what follows it, so states cannot branch"
    elif model.full_attention:
        problem = "it needs a block-causal model, such as SDAR, which can be read left to right"
    elif block_length > _LONGEST_VERIFIED_BLOCK:
        problem = f"it takes a block_length of up to {_LONGEST_VERIFIED_BLOCK}, not {block_length}"
    return problem
