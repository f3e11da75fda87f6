"""Turns prompts and chat messages into token ids, and token ids into text."""
