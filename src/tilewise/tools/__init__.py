"""Tools that look inside a function: check, explain, export and tune."""
