"""`Linear`: a layer's weight matrix, quantized or not, and the matmuls that apply it."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jetjax.model.shards import WHOLE, Shards
from jetjax.model.weights import Weights, axes_of, group_axis, part_name, splits_features
from pallas_kernels.backends import Backend, Backends
from pallas_kernels.grouped_matmul import Tiles, grouped_matmul
from pallas_kernels.matmul import Activation, Packed, matmul
from pallas_kernels.matmul.activation import SILU
from pallas_kernels.norm import Quantized, quantize_rows
from pallas_kernels.slices import Vector

type TokenRows = Float[Array, "rows features"]  # One row for each token of the pass.


class Linear(NamedTuple):
    """A weight in the layout that the matmul kernels take.

    A gated weight has two parts, the gate and the up projection, which the matmul's activation
    joins into one output. A weight of experts has one matrix for each expert.
    """

    values: Float[Array, "*experts parts columns features"] | Packed
    scales: Vector | None  # Of float8 values, as [*experts, parts, columns].
    order: Int[Array, "*experts features"] | None  # The input that each feature multiplies.
    input_shards: Shards  # How the inputs are divided among devices.

    @classmethod
    def of(cls, weights: Weights, name: str, shards: Shards) -> Self:
        """Reads the weight `name`, and its parts if it is quantized, from one layer's weights."""
        values = weights[name]
        experts, parts = values.shape[: group_axis(name)], 2 if "pair" in axes_of(name) else 1
        values = values.reshape(*experts, parts, -1, values.shape[-1])

        def part(kind: str, *groups: int) -> Any:
            array = weights.get(part_name(name, kind))
            return None if array is None else array.reshape(*experts, *groups, *values.shape[-3:-1])

        group_scales = part("group_scale", -1)
        return cls(
            values
            if group_scales is None
            else Packed(values, group_scales, part("group_zero", -1)),
            part("scale"),
            weights.get(part_name(name, "order")),
            shards if splits_features(name) else WHOLE,
        )

    @property
    def quantizes_inputs(self) -> bool:
        """Whether the matmul takes float8 rows. The kernel before it can then produce them."""
        return self.scales is not None

    def __call__(
        self,
        x: TokenRows | Quantized,
        *,
        dtype: DTypeLike,
        backends: Backends,
        activation: Activation = SILU,
        split: bool = False,
    ) -> Float[Array, "splits rows columns"]:
        """Multiplies `x` by the weight. With `split`, the result may be several partial sums."""
        rows, scales = self._operands(x, backends.norm)
        if self.order is not None:
            rows = self._in_order(rows, self.order[None])
        return matmul(
            rows,
            self.values,
            scales,
            dtype=dtype,
            backend=backends.matmul,
            split=split,
            activation=activation,
            stored=True,
        )

    def grouped(
        self,
        x: TokenRows | Quantized,
        tiles: Tiles,
        *,
        dtype: DTypeLike,
        backend: Backend,
        activation: Activation,
    ) -> Float[Array, "rows columns"]:
        """Multiplies each row of `x` by the matrix of the expert that `tiles` assigns to it."""
        rows, scales = self._operands(x, backend)
        if self.order is not None:
            rows = self._in_order(rows, self.order[tiles.group_of_rows(len(rows))])
        return grouped_matmul(
            rows, self.values, tiles, scales, dtype=dtype, backend=backend, activation=activation
        )

    def _in_order(self, rows: TokenRows, order: Int[Array, "#rows features"]) -> TokenRows:
        """The inputs that this device's features multiply. Other devices may hold some of them."""
        whole = self.input_shards.gather(rows, "tensor", axis=1)
        return jnp.take_along_axis(whole, order, axis=1, mode="clip")

    def _operands(self, x: TokenRows | Quantized, backend: Backend) -> tuple[TokenRows, Any]:
        """The rows in the weight's format, and the scales of both operands."""
        if self.scales is None:
            assert not isinstance(x, Quantized)
            return x, ()
        if not isinstance(x, Quantized):
            x = quantize_rows(x, backend=backend)
        return x.values, (x.scales, self.scales)
