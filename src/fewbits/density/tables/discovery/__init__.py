"""Finding the rules in a table's values: a file for each kind, and `search`, which joins them."""
