"""Turns a stage graph and its arrays into buffers and launches. Start at `planner.py`."""
