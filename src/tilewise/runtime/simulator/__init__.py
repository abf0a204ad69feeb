"""A GPU imitated with NumPy, which notices what real ones let pass."""
