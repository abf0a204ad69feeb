"""The front end: runs a Python function on symbolic values and records a stage graph.

Each layer imports only those below it. The few calls that go upwards are in `core/hooks.py`.

| layer | job |
| --- | --- |
| `tracing.py`, `kernel_tracing.py` | The entry points: from arguments to a graph or a routine. |
| `definition.py`, `monoid_tracing.py` | Calling a stencil, fused function or reduction's `op`. |
| `intrinsics.py` | The `tw.` functions on values. |
| `python/` | The evaluator of Python's statements. |
| `numpy/`, `explicit/` | Overloads of NumPy and the built-ins; what `@tw.kernel` adds. |
| `core/` | Values, types, images, tables, and the state of the trace. |
"""
