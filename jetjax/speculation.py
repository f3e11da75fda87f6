"""The methods of speculative decoding, for `GenerationConfig(speculation=...)`."""

from jetjax.decoding.speculation import Drafter, Lookahead, NGram, SelfVerify
from jetjax.outputs import Acceptance

__all__ = ["Acceptance", "Drafter", "Lookahead", "NGram", "SelfVerify"]
