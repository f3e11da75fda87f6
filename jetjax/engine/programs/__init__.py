"""How the functions of a step are compiled: for which sizes, and when."""
