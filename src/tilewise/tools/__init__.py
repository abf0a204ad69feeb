"""Tools that look inside a function: check, explain, export and tune; and the self-test."""
