"""Decides how a stage graph runs: what shares a kernel, what is staged, and in what tiles."""
