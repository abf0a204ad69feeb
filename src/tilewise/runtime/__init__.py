"""Devices, arrays and caches: everything that touches hardware or disk."""
