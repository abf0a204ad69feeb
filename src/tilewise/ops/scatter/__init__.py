"""Scatter: a reduction whose destination is computed. Histograms and labels are made of it."""
