"""The programs of a step, as pure functions: `edit`, `forward`, `draw` and `advance`."""
