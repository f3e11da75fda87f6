"""Grammars: what users write, the checks on it, and the matchers that follow an output."""
