"""A stencil or fused function: its parameters, and what calling it on symbolic values does."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

import numpy as np

from tilewise.dtypes import F32, F64, DType
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir.graph import AXES, CHANNEL, Border, Image, Modes
from tilewise.ir.kernel import Line
from tilewise.language import intrinsics
from tilewise.language.core import hooks, limits
from tilewise.language.core.axes import array_axes, has_own_size, is_true_of_sizes, like_of
from tilewise.language.core.broadcasting import goes_by_position, lined_up
from tilewise.language.core.context import PIXEL, NeedsLayout, current
from tilewise.language.core.domains import extent_like, samples_like, shaped_like
from tilewise.language.core.images import WholeState, Window, channels_of, window_on
from tilewise.language.core.movement import staged
from tilewise.language.core.stage_axes import for_stencil, for_table, has_moved_axes, under_layout
from tilewise.language.core.tables import TableView, computed_table, fixed_table
from tilewise.language.core.values import (
    Value,
    as_stored,
    as_value,
    broadcast,
    concrete,
    is_sequence,
    is_symbolic,
    is_whole,
    leaves,
    stating,
    unified,
)
from tilewise.language.python.evaluator import traceable
from tilewise.language.python.user_code import defaults_of

ParameterRole = Literal["const", "table", "state", "shape", "any"]

Const = Annotated[Any, "const"]
"""Annotates a parameter whose value is known while compiling."""
Table = Annotated[Any, "table"]
"""Annotates an array that is read by absolute index, clamped to its bounds."""
State = Annotated[Any, "state"]
"""Annotates values that each pixel keeps from call to call. `tw.state` allocates them."""
Shape = Annotated[Any, "shape"]
"""Annotates a tuple of sizes. Like an image's own, they are not compiled in."""
_ROLES: dict[ParameterRole, Any] = {"const": Const, "table": Table, "state": State, "shape": Shape}

KEYWORDS = ("mode", "cval", "layout", "dtype", "out", "schedule", "device")


def _role(annotation: Any, scope: Mapping[str, Any]) -> ParameterRole:
    if isinstance(annotation, str):  # postponed, as under `from __future__ import annotations`
        known = {role.title(): marker for role, marker in _ROLES.items()}
        named = [known.get(word) or scope.get(word) for word in re.findall(r"\w+", annotation)]
    else:
        named = [annotation, *get_args(annotation)]
    roles = (role for role, marker in _ROLES.items() if any(each is marker for each in named))
    return next(roles, "any")


def _allows_float(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return "float" in re.split(r"\s*\|\s*", annotation)
    return float in get_args(annotation)


class Definition:
    def __init__(
        self, function: Callable[..., Any], is_stencil: bool, keywords: tuple[str, ...] = KEYWORDS
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"expected a function, not {function!r}; name any keywords")
        self.function, self.is_stencil = function, is_stencil
        self.name: str = getattr(function, "__name__", "stencil").strip("<>_") or "stencil"
        try:
            self.signature = inspect.signature(function)
        except ValueError:
            raise ArgumentTypeError(
                f"{self.name} does not tell its parameters; call it from a function of your own"
            ) from None
        scope = getattr(function, "__globals__", {})
        self.roles: dict[str, ParameterRole] = {}
        for name, parameter in self.signature.parameters.items():
            if name in keywords or parameter.kind is parameter.VAR_KEYWORD:
                raise LanguageError(
                    f"{self.name} cannot have the parameter {parameter}: every call takes the "
                    f"keyword{'s' * (len(keywords) > 1)} {', '.join(keywords)}; "
                    "give yours another name"
                )
            self.roles[name] = _role(parameter.annotation, scope)
        self.numeric = frozenset(
            name
            for name, parameter in self.signature.parameters.items()
            if self.roles[name] == "table" and _allows_float(parameter.annotation)
        )
        """The parameters annotated `float | tw.Table`. A number there is a run-time value, an array
        is a table, and a tuple or a list is compiled in."""
        self.takes_shape = "shape" not in self.roles
        """Whether `shape=` is the result's size. It is then passed as one more argument."""

    @property
    def line(self) -> Line:
        code = getattr(self.function, "__code__", None)
        return Line(code.co_filename, code.co_firstlineno) if code else Line("", 0)

    def bind(self, args: tuple[Any, ...], options: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name, in the parameters' order. Those of `*rest` are `rest 0`, ..."""
        try:
            bound = self.signature.bind(*args, **options)
        except TypeError as error:
            raise ArgumentTypeError(f"{self.name}(): {error}") from None
        # The defaults may have been replaced since the signature was taken.
        bound.arguments = defaults_of(inspect.unwrap(self.function)) | bound.arguments
        bound.apply_defaults()
        flat = {}
        for name, value in bound.arguments.items():
            if self.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
                flat.update({f"{name} {index}": each for index, each in enumerate(value)})
            else:
                flat[name] = value
        return flat

    def names_of_positional(self, count: int) -> list[str]:
        """What `bind` calls the first `count` arguments."""
        names = []
        for name, parameter in self.signature.parameters.items():
            many = parameter.kind is parameter.VAR_POSITIONAL
            names += [f"{name} {index}" for index in range(count)] if many else [name]
        return (names + ["?"] * count)[:count]

    def role(self, name: str) -> ParameterRole:
        return self.roles.get(name.partition(" ")[0], "shape" if name == "shape" else "any")

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """Traces the function itself, on arguments named as `bind` names them."""
        positional = dict(arguments)
        by_keyword = {
            name: positional.pop(name)
            for name, parameter in self.signature.parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        return traceable(self.function)(*positional.values(), **by_keyword)

    def apply(
        self,
        arguments: Mapping[str, Any],
        mode: Modes | None = None,
        cval: float | None = None,
        layout: str | None = None,
        dtypes: tuple[DType | None, ...] | DType | None = None,
    ) -> Any:
        """Traces one call, and returns a whole image or a tuple of them."""
        trace = current()
        if trace.tile:
            raise LanguageError(
                f"{self.name} works on whole images, and cannot be called on a tile; "
                "call it before tw.map_tiles, or use a helper without a decorator"
            )
        if trace.launch:
            raise LanguageError(
                f"{self.name} works on whole images, and cannot be called inside a kernel; "
                "call it before the launch, or use a helper without a decorator"
            )
        images = {
            name: value
            for name, value in arguments.items()
            if trace.any_shapes and self.role(name) == "any" and _has_pixels(value)
        }
        if any(map(has_moved_axes, images.values())):
            if layout is not None and not layout.startswith("..."):
                with under_layout(self.name, images, layout) as fitted:
                    return self.apply({**arguments, **fitted}, mode, cval, None, dtypes)
            images = for_stencil(self.name, images) if self.is_stencil else images
        arguments = {**arguments, **images}
        shape = arguments.pop("shape", None) if self.takes_shape else None
        inherited = trace.asked_shape if shape is None and self.takes_shape else shape
        no_batch = () if shape is None else (shaped_like(self.name, frozenset(), [1] * trace.rank),)
        trace.applied += self.is_stencil
        limits.STENCILS.check(trace.applied)
        if layout is not None:
            require_layout(layout)
        border = Border(mode or trace.border.mode, trace.border.cval if cval is None else cval)
        asked = dtypes if isinstance(dtypes, tuple) else (dtypes,)
        working = F64 if F64 in asked else trace.working
        inputs = {
            name: self._prepare(name, value, border, working) for name, value in arguments.items()
        }
        windows = [each for each in inputs.values() if type(each) is Window]
        states = {name: each for name, each in inputs.items() if isinstance(each, WholeState)}
        state_tracer = hooks.state_tracer(self.name, states) if states and self.is_stencil else None
        # A stage is computed for every pixel, whatever branch the call stands in.
        with trace.having(
            border=border,
            working=working,
            in_stencil=self.is_stencil,
            stencil_depth=trace.stencil_depth + self.is_stencil,
            batch_like=tuple(each.like for each in windows) or no_batch or trace.batch_like,
            conditions=(),
            asked=asked,
            asked_shape=None if self.is_stencil else shape,
            effects=state_tracer is not None,
            steps=state_tracer.body if state_tracer else [],
        ):
            result = self.call(inputs | state_tracer.views if state_tracer else inputs)
            if result is None and states:
                result = ()
            elif result is None or (isinstance(result, tuple) and not result):
                raise LanguageError(f"{self.name} returns nothing; end it with `return value`")
            several = isinstance(result, tuple)
            limits.OUTPUTS.check(len(result) if several else 1)
            if self.is_stencil and windows and all(each.is_sampled for each in windows):
                shape = inherited
            like = self._result_like(windows, shape, result)
            results = [self._whole_image(each, like) for each in (result if several else [result])]
            if isinstance(dtypes, tuple) and len(dtypes) != len(results):
                raise ArgumentError(
                    f"{self.name} has {len(results)} output(s), but dtype= or out= "
                    f"gives {len(dtypes)}"
                )
            for index, dtype in enumerate(asked * len(results) if len(asked) == 1 else asked):
                out = results[index]
                results[index] = intrinsics.cast(out, dtype) if dtype else intrinsics.as_stage(out)
            if has_own_size(like) and not state_tracer:
                # Its offsets and positions must not be taken for its reader's.
                results = [staged(self.name, each) for each in results]
        if len(results) == 1 and not trace.in_stencil and self.name != "lambda":
            trace.image_names[unified(results[0])[0].expr] = self.name
        if state_tracer:
            results = state_tracer.finish(results, like)
        if isinstance(first := next(iter(arguments.values()), None), list) and is_whole(first):
            for each in results:
                each.listed = is_sequence(each)
        return tuple(results) if several else results[0]

    def _result_like(self, windows: Sequence[Window], shape: Any, result: Any) -> frozenset[Image]:
        """What sizes a result: `shape`, or the images that are not only sampled, or the first."""
        every = frozenset[Image]().union(*(each.like for each in windows))
        if not (current().any_shapes or any(each.producer or each.domain for each in every)):
            return every
        if shape is None:
            sizing = [each.like for each in windows if not each.is_sampled]
            sizing = sizing or [each.like for each in windows[:1]]
        else:
            sizing = [shaped_like(self.name, windows[0].like if windows else every, shape)]
            by_offset = (each.like for each in windows if each.is_read_by_offset)
            for image in like_of(result).union(*by_offset):
                self._check_size(image, sizing[0])
        sampled = (samples_like(each.like) for each in windows if each.like not in sizing)
        return frozenset[Image]().union(*sizing, *sampled)

    def _check_size(self, image: Image, asked: frozenset[Image]) -> None:
        for axis in AXES[-current().rank :]:
            own, wanted = extent_like(frozenset([image]), axis), extent_like(asked, axis)
            if not (is_true_of_sizes(own == 1) or is_true_of_sizes(own == wanted)):
                if not self.is_stencil and image.domain:
                    raise ArgumentError(
                        f"{self.name} works out its result's size itself, and shape= differs from "
                        "it; leave shape= out, and crop the result or give it to tw.resize"
                    )
                raise ArgumentError(
                    f"{self.name} combines {image.name} with its result pixel by pixel, so shape= "
                    "must be that image's size; a stencil reads an image of another size only "
                    "with .at or .sample"
                )

    def _prepare(self, name: str, value: Any, border: Border, working: DType) -> Any:
        if name in self.numeric and not isinstance(value, Window):
            is_array = is_whole(value) or (isinstance(value, np.ndarray) and value.ndim > 0)
            if not (is_array and self.is_stencil):
                return value
        role = self.role(name)
        value = value.whole() if isinstance(value, Window) else value
        varies = is_symbolic(value) and not isinstance(value, TableView) and _varies(value)
        narrowed = working is not current().working and is_symbolic(value) and not varies
        if isinstance(value, WholeState) != (role == "state"):
            raise LanguageError(
                f"{self.name}'s {name} is {'a' if role == 'state' else 'not a'} tw.State, unlike "
                "what it was given; annotate the parameters of both functions as tw.State"
            )
        if role == "const" or (narrowed and as_value(leaves(value)[0]).expr.dtype is F32):
            value = concrete(value, f"{name} is a tw.Const, and cannot depend on a pixel")
        if role == "table" and varies and not current().in_stencil:
            return computed_table(name, for_table(name, value))
        if role == "table" and value is not None and not isinstance(value, TableView):
            complaint = (
                f"{name} is a tw.Table, and cannot be made of one pixel's values; pass a whole "
                "image to it from a @tw.fuse function"
            )
            with current().having(working=working):
                return fixed_table(name, concrete(value, complaint))
        if role == "any" and isinstance(value, np.ndarray) and value.ndim:
            raise LanguageError(
                f"{self.name} was given an array for {name} that is not an argument of the fused "
                "function; pass it in, or annotate the parameter as tw.Table"
            )
        if role == "any" and varies:
            value = value if current().in_stencil else _as_numpy_types_it(value)
            if self.is_stencil and set(array_axes(value)) - {CHANNEL}:  # or else it is one pixel
                return window_on(name, value, border)
            return self._whole_image(value)
        return value

    def _whole_image(self, result: Any, like: frozenset[Image] = frozenset()) -> Any:
        def varying(channel: Any) -> Value:
            value = as_value(channel)
            marked: Value = stating(Value(value.scalar, value.deps | like | {PIXEL}), value.stated)
            return marked

        if isinstance(result, list) and goes_by_position(result):
            result = [*lined_up(*result)]
        channels_of(result)
        return stating(broadcast(varying, result), getattr(result, "stated", None))


def _as_numpy_types_it(image: Any) -> Any:
    """`~img` or `np.maximum(img, 9)` in the type of `img`, which holds it, and not as an int32."""
    channels = leaves(image)
    if getattr(image, "stated", None) or any(getattr(each, "stated", None) for each in channels):
        return image
    whole = [each.scalar for each in unified(as_stored(image))]
    dtype = whole[0].nominal
    fits = dtype and all(dtype.holds(each.expr.bounds) for each in whole)
    return stating(image, dtype) if fits else image


def _has_pixels(value: Any) -> bool:
    return is_whole(value) and bool(set(array_axes(value)) - {CHANNEL})


def _varies(value: Any) -> bool:
    return any(isinstance(leaf, Value) and leaf.varies for leaf in leaves(value))


def require_layout(layout: str) -> None:
    trace = current()
    if layout.startswith("..."):  # a default for a whole call; a stage takes its caller's axes
        return
    if layout.replace("C", "") == trace.layout.replace("C", "") and (
        "C" not in layout or layout in (trace.layout, trace.layout + "C")
    ):
        trace.layout_confirmed = True
    elif trace.layout_confirmed:
        raise LanguageError(
            f"a stage has layout {layout} in a call whose layout is {trace.layout}; stages that "
            "see the axes differently cannot share a kernel, so call them one after the other"
        )
    else:
        raise NeedsLayout(layout)
