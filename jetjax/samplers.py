"""The sampler interface and the built-in samplers, under the name that users import."""

from jetjax.decoding.block import Block, Sampler, highest
from jetjax.decoding.exploration import EpsilonRandom, SequentialFirst
from jetjax.decoding.samplers import (
    AntiSequential,
    CausalWaterfall,
    DynamicPmax,
    EntropyBounded,
    LowConfidenceDynamic,
    LowConfidenceStatic,
    Random,
    Sequential,
)

__all__ = [
    "AntiSequential",
    "Block",
    "CausalWaterfall",
    "DynamicPmax",
    "EntropyBounded",
    "EpsilonRandom",
    "LowConfidenceDynamic",
    "LowConfidenceStatic",
    "Random",
    "Sampler",
    "Sequential",
    "SequentialFirst",
    "highest",
]
