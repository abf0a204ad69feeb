"""The front end: runs a Python function on symbolic values and records a stage graph."""
