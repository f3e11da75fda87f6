"""GPU kernels for block-diffusion inference, each with an XLA reference.

Every operation has one entry point that takes a `backend`: `"mosaic"` (Pallas Mosaic GPU, for
Hopper), `"triton"` (through jax-triton) or `"xla"`. `backends.choose_backend` picks one for each
operation.
"""
