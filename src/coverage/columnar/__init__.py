"""Domain-independent algorithms on Polars frames and NumPy arrays."""
