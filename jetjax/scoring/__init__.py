"""The log-probabilities of given continuations."""
