"""`tw.iterate`, with temporal blocking."""
