"""Runs Python's statements on symbolic values."""
