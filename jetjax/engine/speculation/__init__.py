"""Speculation: what each method adds to a request's pass, and makes of its draw."""
