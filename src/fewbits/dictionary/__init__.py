"""Sparse coding and classical dictionary learning, and what autoencoders share with them."""
