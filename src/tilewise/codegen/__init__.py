"""Kernels in, source text out."""
