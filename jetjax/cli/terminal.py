"""Printing a model's text."""

import sys
from typing import TextIO

import jetjax
from jetjax.workbench.watch import CONTROLS


def printable(text: str, stream: TextIO) -> str:
    """A terminal gets control characters spelt out, and a pipe gets the text exactly."""
    return text.translate(CONTROLS) if stream.isatty() else text


def print_update(update: jetjax.Update) -> None:
    print(printable(update.text, sys.stdout), end="\n" if update.completion else "", flush=True)
