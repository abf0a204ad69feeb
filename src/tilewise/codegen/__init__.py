"""From kernels to source text: the passes in `passes`, then one module for each language."""
