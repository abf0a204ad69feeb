"""Lowerings for the CPU: one file a form."""
