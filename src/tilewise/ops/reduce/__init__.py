"""Reductions: `tw.reduce` and `tw.tile_reduce`."""
