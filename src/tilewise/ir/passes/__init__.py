"""Rewrites of expressions and of statements that do not depend on the target."""
