"""Recomputing the log-probabilities of completions, for training on them."""
