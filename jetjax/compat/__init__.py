"""JetEngine's interface, over `Engine`. docs/jetengine.md lists the differences."""

from jetjax.compat.llm import LLM
from jetjax.compat.sampling_params import SamplingParams

__all__ = ["LLM", "SamplingParams"]
