"""NumPy's functions on symbolic values."""
