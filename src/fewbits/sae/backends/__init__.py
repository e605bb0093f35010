"""The primitives of a step, for each kind of hardware."""
