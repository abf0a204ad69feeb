"""Overloads: what NumPy's functions, `math` and the built-ins do on symbolic values."""
