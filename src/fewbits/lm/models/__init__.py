"""One view of any causal language model."""
