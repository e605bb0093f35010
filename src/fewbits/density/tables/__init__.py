"""Tables of words, numbers, dates and holes."""
