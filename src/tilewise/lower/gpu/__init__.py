"""Lowerings that serve every GPU back end."""
