"""Symbolic values and images, their types, and the state of the trace in progress."""
