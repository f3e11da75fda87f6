"""A feature for each method of speculation, beside the programs that it runs."""
