"""Printing a model's text."""

import sys

import jetjax
from jetjax.workbench.watch import CONTROLS


def print_update(update: jetjax.Update) -> None:
    """A terminal gets control characters spelt out, and a pipe gets the text exactly."""
    text = update.text.translate(CONTROLS) if sys.stdout.isatty() else update.text
    print(text, end="\n" if update.completion else "", flush=True)
