"""The host's side of a Metal export, in Swift.

`encoding` writes the statements that encode the launches. `function` wraps them for a program that
keeps its own pipelines and arrays, and `filter_class` in a class that keeps them itself, with the
help of `Support.swift`. `package` makes that a Swift package.
"""
