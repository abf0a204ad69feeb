"""Lowerings for GPUs: one file a form, serving every GPU back end."""
