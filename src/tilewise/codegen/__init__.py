"""From kernels to source text: `legalize` runs the `rewrites`, and each language has a printer."""
