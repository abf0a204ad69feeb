"""Every call that goes upwards, against the direction of imports.

A symbolic value's methods, such as indexing and `__array_function__`, are implemented by modules
that themselves build on values. Each of those modules assigns its functions to the names below
when it is imported. `tilewise.api` imports them all, so every name is set before a trace starts.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tilewise.dtypes import DType
from tilewise.ir.graph import Image
from tilewise.ir.routine import Step

# core/axes.py
layout_of: Callable[[Any], str]
spatial_shape: Callable[[Any], tuple[Any, ...]]

# core/broadcasting.py
lined_up: Callable[..., Sequence[Any]]
call_ufunc: Callable[..., Any]

# core/rearranging.py
by_position: Callable[[Sequence[Any]], list[Any]]
in_usual_order: Callable[[Any], Any]

# core/selection.py
select_item: Callable[[Sequence[Any], Any], Any]
assign_item: Callable[[list[Any], Any, Any], None]

# core/small_arrays.py
from_objects: Callable[[Any], Any]

# core/whole_images.py
get_item: Callable[[Any, Any], Any]
set_item: Callable[[Any, Any, Any], None]
first_axis: Callable[[Any], list[Any]]
in_place: Callable[[Any, Any], Any]
copy_of: Callable[[Any], Any]
look_up: Callable[[Callable[..., Any], int, Sequence[Any]], Any]

# numpy/overloads.py
call_numpy: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]

# python/error_lines.py
line_being_traced: Callable[[], object]

# ops/matmul/trace.py
product: Callable[[Any, Any], Any]

# ops/tile_map/trace.py
tile_array: Callable[[Sequence[int], DType], Any]


class StateTracer(Protocol):
    """Records one call of a stencil that has `tw.State` parameters."""

    body: list[Step]
    views: dict[str, Any]
    """The arrays that the stencil receives for its states, by parameter."""

    def finish(self, results: Sequence[Any], like: frozenset[Image]) -> list[Any]: ...


# ops/state/trace.py
state_tracer: Callable[[str, Mapping[str, Any]], StateTracer]
