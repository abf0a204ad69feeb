"""Rewrites of a kernel for what a shading language lacks or leaves undefined. One file a pass."""
