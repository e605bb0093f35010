"""From a table as people keep it to an array of floats, and back."""
