"""Stencils with a `tw.State` parameter."""
