"""Seeing what a sampler does: in a notebook, in a terminal, and against other samplers."""
