"""Threads, memory, progress and errors."""
