"""What happens at a call: sorting arguments, finding a cached trace and plan, and launching.

A stencil or fused function goes from `function` through `operands` and `specialize` to `calls`; an
explicit kernel from `kernels` through `operands` to `kernel_plans`. Both keep `caches`.
"""
