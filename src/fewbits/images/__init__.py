"""Photos and long signals, a patch at a time."""
