"""Lowerings for the CPU, with explicit vectors."""
