"""Who runs in each pass, and in which pages. Plain Python and NumPy."""
