"""Models of fixed-length vectors of whole numbers."""
