"""Turns a group and its schedule into kernel statements."""
