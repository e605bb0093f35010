"""Compiled inner loops. Each runs on one block, on one thread, without the GIL."""
