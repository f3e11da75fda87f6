"""Grammars and speculation, which reach the loop only through the hooks of `Feature`."""
