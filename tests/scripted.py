"""A sampler that makes any model write a given text."""

import jax
import numpy as np
from flax import struct

from jetjax import GenerationConfig

_LONGEST = 256  # One length for every text, so that they share a compiled program.


@struct.dataclass
class Writes:
    token_ids: jax.Array

    def __call__(self, block):
        return block.masked, self.token_ids[block.index.clip(0, _LONGEST - 1)]


def writes(params, text):
    """The sampler. It follows `text` with stop tokens."""
    ids, stop = params.tokenizer.codec.encode(text), params.config.stop_token_ids[0]
    return Writes(np.array(ids + [stop] * (_LONGEST - len(ids)), np.int32))


def script(params, text, **settings):
    """A config under which the model writes `text` and ends its turn."""
    defaults = {"sampler": writes(params, text), "denoising_steps": 1, "seed": 0}
    return GenerationConfig(**defaults | {"max_tokens": _LONGEST} | settings)
