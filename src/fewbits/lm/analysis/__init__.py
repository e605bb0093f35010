"""Questions about a dictionary's features, put to the language model."""
