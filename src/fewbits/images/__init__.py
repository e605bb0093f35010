"""Photos, volumes and long signals, a patch at a time."""
