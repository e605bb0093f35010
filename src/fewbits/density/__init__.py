"""Autoregressive models: p(x) is the product of each value's probability given the earlier ones."""
