"""Models of text and integer sequences."""
