"""The sampler interface and the built-in samplers, under the name that users import."""

from jetjax.decoding.block import Block, Sampler, highest
from jetjax.decoding.exploration import EpsilonRandom, SequentialFirst
from jetjax.decoding.samplers import (
    AntiSequential,
    CausalWaterfall,
    ConfidenceThreshold,
    DynamicPmax,
    EntropyBounded,
    LeastEntropy,
    LowConfidenceDynamic,
    LowConfidenceStatic,
    Origin,
    Random,
    Sequential,
    Top2Margin,
)

__all__ = [
    "AntiSequential",
    "Block",
    "CausalWaterfall",
    "ConfidenceThreshold",
    "DynamicPmax",
    "EntropyBounded",
    "EpsilonRandom",
    "LeastEntropy",
    "LowConfidenceDynamic",
    "LowConfidenceStatic",
    "Origin",
    "Random",
    "Sampler",
    "Sequential",
    "SequentialFirst",
    "Top2Margin",
    "highest",
]
