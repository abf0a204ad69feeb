"""Calling a stencil or fused function: the cache lookup, and the slow path behind it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.call import any_cval, transfers
from tilewise.call.arguments import (
    Keywords,
    as_known,
    holds_arrays,
    is_chunked,
    key_of,
    key_of_scalar,
    out_name,
    parse_keywords,
)
from tilewise.call.auto_device import quickest_device
from tilewise.call.caches import CallCache
from tilewise.call.calls import Call, NeedsMutableArrays, OutputOverlaps
from tilewise.call.operands import Operands
from tilewise.call.pickling import Picklable
from tilewise.call.specialize import Specialization, Specializer
from tilewise.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from tilewise.language.core.context import ACTIVE, zeros_of
from tilewise.language.core.cvals import NeedsCval
from tilewise.language.core.images import Window
from tilewise.language.core.recipes import names_in
from tilewise.language.core.values import is_symbolic
from tilewise.language.definition import KEYWORDS, Definition
from tilewise.language.tracing import Known
from tilewise.runtime.cache import Compiling
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.device import Device
from tilewise.runtime.devices import find_device
from tilewise.runtime.interop.frameworks import FRAMEWORKS, View, is_array, require_plain
from tilewise.runtime.interop.importing import ImportedArray, import_array
from tilewise.targets.limits import Limits

_INTEGER = frozenset({int})


class Function(Picklable):
    """A stencil or fused function. Calling it compiles, once for each kind of arguments."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self, function: Callable[..., Any], is_stencil: bool, defaults: Mapping[str, Any]
    ) -> None:
        if unknown := sorted(defaults.keys() - ({*KEYWORDS, "halo", "shape", "chunked"} - {"out"})):
            raise ArgumentTypeError(
                f"{unknown[0]} cannot be given to the decorator; it takes mode, cval, layout, "
                "dtype, schedule, device, halo, shape and chunked"
            )
        parse_keywords(defaults)
        self.definition = Definition(function, is_stencil)
        self.defaults = dict(defaults)
        self._chunked = self.defaults.pop("chunked", None)
        if self._chunked is not None and not callable(self._chunked):
            raise ArgumentTypeError(f"chunked= takes a function, not {self._chunked!r}")
        self._keywords: tuple[str, ...] = (
            *KEYWORDS,
            *(each for each in ("halo", "shape") if each not in self.definition.roles),
        )
        functools.update_wrapper(self, function, updated=())
        self._specializer = Specializer(self.definition)
        self._calls: CallCache[Call] = CallCache()
        self._by_value: dict[Hashable, list[bool | None]] = {}

    def __repr__(self) -> str:
        kind = "stencil" if self.definition.is_stencil else "function"
        return f"<tilewise {kind} {self.definition.name}>"

    def __get__(self, instance: object, owner: type | None = None) -> "Function":
        """Never binds. Being a descriptor makes `help` show a function's parameters."""
        return self

    def init_arguments(self) -> tuple[Any, ...]:
        defaults = {**self.defaults, "chunked": self._chunked}
        return self.__wrapped__, self.definition.is_stencil, defaults

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        passed = (*args, *options.values()) if options else args
        spelling = (len(args), *options) if options else len(args)
        by_value = self._by_value.get(spelling)
        if by_value is None:
            by_value = self._by_value[spelling] = [
                None if name in self.definition.numeric else self._is_constant(name)
                for name in self._names(args, options)
            ]
        key, values = _probe(spelling, passed, by_value)
        call = self._calls.find(key, passed)
        if call is None and key is not None and "cval" in options:
            index, cval = len(args) + [*options].index("cval"), options["cval"]
            call = self._find_in(any_cval.family_of(key, index, cval), passed, cval)[1]
        if call is not None and (call.has_images or not ACTIVE.get()):
            try:
                return call.run(passed, values)
            except OutputOverlaps:
                pass
        if key is None and (inputs := _import_inputs(self.definition, args, options)):
            return self._call_imported(*inputs, args, options)
        return self._call_slowly(args, options, key, values)

    def forget_calls(self) -> None:
        """Empties the call cache, so that the next calls choose their schedules again."""
        self._calls.clear()

    def _names(self, args: Sequence[Any], options: Iterable[str]) -> list[str]:
        named = (out_name(0) if name == "out" else name for name in options)
        return [*self.definition.names_of_positional(len(args)), *named]

    def _is_constant(self, name: str) -> bool:
        return name in self._keywords or self.definition.role(name) in ("const", "shape")

    def bind(
        self, args: Sequence[Any], options: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Keywords]:
        named = {name: value for name, value in options.items() if name not in self._keywords}
        stated = {n: value for n, value in options.items() if n in KEYWORDS and value is not None}
        arguments = self.definition.bind(tuple(args), named)
        for name, value in arguments.items():
            is_listed = name in self.definition.numeric and isinstance(value, list | tuple)
            if is_listed and not is_symbolic(value):
                arguments[name] = as_known(value)  # or it would be taken for a table
        shape = options.get("shape", self.defaults.get("shape"))
        if self.definition.takes_shape and shape is not None:
            arguments["shape"] = shape
        return arguments, parse_keywords({**self.defaults, **stated})

    def specialize(self, operands: Operands, device: Device | None = None) -> Specialization:
        """Specializes for a `Call`, which fills the precomputed tables."""
        limits = device.limits if device else None
        call = operands.inputs, operands.views, operands.keywords, limits
        with Compiling.lock:
            return self._specializer.specialize(*call, precomputes=True, device=device)

    def specialize_for(
        self,
        arguments: Mapping[str, Any],
        views: Mapping[str, View],
        keywords: Keywords,
        limits: Limits | None = None,
        unroll_budget: int | None = None,
        has_samplers: bool = False,
        device: Device | None = None,
    ) -> Specialization:
        """Specializes with the contents of precomputed tables in the graph."""
        with Compiling.lock:
            return self._specializer.specialize(
                arguments, views, keywords, limits, unroll_budget, False, has_samplers, device
            )

    def choose_device(self, operands: Operands) -> Device:
        wanted = operands.keywords.device
        if wanted == "auto" and operands.images_device is CPU:
            return quickest_device(self.specialize(operands, CPU))
        return operands.images_device if wanted in (None, "auto") else find_device(wanted)

    def _call_imported(
        self,
        imported: Mapping[int, ImportedArray],
        lead: ImportedArray | None,
        args: Sequence[Any],
        options: Mapping[str, Any],
    ) -> Any:
        """Reaches a warm call with lists, and with arrays that kernels cannot read as they are."""
        arrays = [imported[at].array if at in imported else each for at, each in enumerate(args)]
        hand_back = transfers.result_converter(lead, imported.values())
        results = self(*arrays, **options)
        transfers.release(imported.values())
        if results is None:
            return None
        return tuple(map(hand_back, results)) if type(results) is tuple else hand_back(results)

    def _call_slowly(
        self, args: Sequence[Any], options: Mapping[str, Any], key: Hashable, values: list[Any]
    ) -> Any:
        arguments, keywords = self.bind(args, options)
        is_a_stage = "shape" in arguments and not self._has_images(arguments)
        if (trace := ACTIVE.get()) and (is_a_stage or any(map(_is_traced, arguments.values()))):
            if keywords.out is not None:
                raise ArgumentError("out= has no meaning inside a fused function; return the value")
            trace.note_branches()
            plain = {n: v.value if isinstance(v, Known) else v for n, v in arguments.items()}
            return self.definition.apply(plain, *keywords[:4])
        halo = ({} if "halo" in arguments else options).get("halo", self.defaults.get("halo"))
        if any(is_chunked(v) and self.definition.role(n) == "any" for n, v in arguments.items()):
            from tilewise.call.chunked.dask import call_lazily
            from tilewise.call.chunked.own_forms import call_own_form

            if self._chunked:
                stated = {**self.defaults, **options}
                return call_own_form(self._chunked, self, arguments, keywords, stated)
            return call_lazily(self, arguments, keywords, halo)
        operands = Operands(self.definition, arguments, keywords)
        device = self.choose_device(operands)
        passed = dict(zip(self._names(args, options), (*args, *options.values()), strict=True))
        try:
            return self._call_whole(operands, device, passed, key, values)
        except NeedsMutableArrays:  # the same GPU, through wgpu
            operands = Operands(self.definition, arguments, keywords)
            return self._call_whole(operands, find_device("metal"), passed, None, values)
        except OutOfMemoryError:
            if not self._can_stream(operands, device):
                raise
        from tilewise.call.chunked.strips import call_in_strips

        operands = Operands(self.definition, arguments, keywords)  # frees the copies that did fit
        spec = self.specialize_for(
            operands.inputs, operands.views, operands.keywords, device.limits
        )
        return call_in_strips(spec, operands, device, halo)

    def _has_images(self, arguments: Mapping[str, Any]) -> bool:
        role = self.definition.role
        return any(role(name) == "any" and is_array(value) for name, value in arguments.items())

    def _can_stream(self, operands: Operands, device: Device) -> bool:
        from tilewise.call.chunked.reach import is_local

        images = operands.arrays.keys() - operands.tables - operands.outs.keys()
        from_host = device is not CPU and operands.images_device is CPU and bool(images)
        return from_host and is_local(self.specialize(operands).traced.graph)

    def _call_whole(
        self,
        operands: Operands,
        device: Device,
        passed: Mapping[str, Any],
        key: Hashable,
        values: list[Any],
    ) -> Any:
        operands.move_to(device, copy)
        try:
            if key is not None and operands.are_as_passed(passed, self._is_constant):
                family = None
                if "cval" in passed:
                    family = any_cval.family_of(key, [*passed].index("cval"), passed["cval"])
                call = self._call_for(key, family, passed, operands, device)
                results = call.run([*passed.values()], values)
            else:
                call, results = self._run_converted(operands, device)
        except OutputOverlaps:
            operands.detach_outputs(device)
            try:
                call, results = self._run_converted(operands, device)
            except OutputOverlaps:
                raise ArgumentError("a tw.State shares memory with another argument") from None
        return operands.hand_back(results, call.layouts, copy)

    def _run_converted(self, operands: Operands, device: Device) -> tuple[Call, Any]:
        named = operands.named
        passed = [*named.values()]
        keywords = key_of(operands.keywords._replace(cval=None, out=None, device=device))
        by_value = [self._is_constant(n) or isinstance(v, tuple) for n, v in named.items()]
        key, values = _probe((keywords, *named), passed, by_value)
        cval = operands.keywords.cval
        family = key, key_of(type(cval))
        call = self._call_for((key, key_of(cval)), family, named, operands, device)
        return call, call.run(passed, values)

    def _call_for(
        self,
        key: Hashable,
        family: Hashable,
        passed: Mapping[str, Any],
        operands: Operands,
        device: Device,
    ) -> Call:
        """`family` is what the key shares with those of calls that differ only in `cval`."""
        in_order, cval = [*passed.values()], operands.keywords.cval
        if call := self._calls.find(key, in_order):
            return call
        if family and type(cval) in (int, float) and not self._calls.is_first(family, key_of(cval)):
            shared, call = self._find_in(family, in_order, cval)
            if call is None:
                with contextlib.suppress(NeedsCval):
                    call = self._new_call_for_any_cval(shared, passed, operands, device)
        if call is None:
            spec = self.specialize(operands, device)
            call = self._new_call(key, spec, passed, operands, device)
        return call

    def _find_in(
        self, family: Hashable, passed: Sequence[Any], cval: Any
    ) -> tuple[Hashable, Call | None]:
        """The family's call that serves `cval`, or else None; and the key that it has or takes."""
        for variant in itertools.count():  # one for each way that questions about `cval` have gone
            call = self._calls.find((family, variant), passed)
            if call is None or (call := call.with_cval(any_cval.plain(cval))):
                break
        return (family, variant), call

    def _new_call_for_any_cval(
        self, key: Hashable, passed: Mapping[str, Any], operands: Operands, device: Device
    ) -> Call | None:
        cval = any_cval.plain(operands.keywords.cval)
        keywords = operands.keywords._replace(cval=any_cval.AnyCval(cval))
        call = operands.inputs, operands.views, keywords, device.limits
        with Compiling.lock:
            spec = self._specializer.specialize(*call, precomputes=True, device=device)
        return self._new_call(key, spec, passed, operands, device).with_cval(cval)

    def _new_call(
        self,
        key: Hashable,
        spec: Specialization,
        passed: Mapping[str, Any],
        operands: Operands,
        device: Device,
    ) -> Call:
        in_order = [*passed.values()]
        named = operands.named  # without an `out=None`
        indices = {name: index for index, name in enumerate(passed) if name in named}
        defaults = {n: value for n, value in operands.arguments.items() if n not in indices}
        with Compiling.lock:
            request, names = operands.keywords.schedule, spec.pinned
            call = Call(spec, device, request, in_order, indices, defaults)
            sized = {name for name, _ in spec.traced.sizes.values()} - operands.tables
            pinned = [at for name, at in indices.items() if name in names or name in sized]
            pinned += [~at for name, at in indices.items() if zeros_of(name) in names]
            precomputed = [indices[name] for name in names_in(spec.traced.kinds) & indices.keys()]
            self._calls.add(key, in_order, pinned, call, precomputed)
        return call


def _import_inputs(
    definition: Definition, args: Sequence[Any], options: Mapping[str, Any]
) -> tuple[dict[int, ImportedArray], ImportedArray | None] | None:
    """Imports the positional inputs that need it. Returns them by index, and the first image.

    It returns None if there are none, or if the call needs `Operands`, as for `out=`.
    """
    if "out" in options or ACTIVE.get() or any(map(is_chunked, (*args, *options.values()))):
        return None
    names = definition.names_of_positional(len(args))
    imported, images = {}, []
    for index, (name, each) in enumerate(zip(names, args, strict=True)):
        role = (
            "const"
            if isinstance(each, list) and name in definition.numeric
            else definition.role(name)
        )
        if role in ("any", "table") and getattr(each, "shape", None) != () and is_array(each):
            images += [index] * (role == "any")
            if type(each) not in FRAMEWORKS:
                imported[index] = import_array(each)
    if "state" in definition.roles.values():  # which would carry a gradient to later calls
        require_plain([each.traceable for each in imported.values()])
    return (imported, imported.get(images[0]) if images else None) if imported else None


def _is_traced(value: Any) -> bool:
    return is_symbolic(value) or isinstance(value, Window)


def _probe(
    spelling: Hashable, passed: Sequence[Any], by_value: Sequence[bool | None]
) -> tuple[Hashable, list[Any]]:
    """Returns the key, or None if an argument needs converting; and addresses and numbers.

    `by_value` is None for an argument that counts by its value only if it is a list or a tuple.
    """
    key: list[Any] = [spelling]
    values = [*passed]
    index = -1  # counted by hand, which is quicker than `zip` or `enumerate`
    for value in passed:
        kind, constant = type(value), by_value[index := index + 1]
        if not constant and kind in FRAMEWORKS:
            described, values[index] = FRAMEWORKS[kind].probe(value)
            key.append(described)
        elif kind is str or (constant and kind is int):
            key.append(value)  # which no key of another kind can equal
        elif kind is float:
            key.append(key_of(value) if constant else float)
        elif kind is int:
            key.append(key_of_scalar(value))
        elif kind is tuple and constant is not False and _INTEGER.issuperset(map(type, value)):
            key.append((int, value))
        elif _is_traced(value):
            return None, values
        elif constant or (constant is None and isinstance(value, list | tuple)):
            key.append(key_of(value))
        else:
            value = values[index] = value.item() if isinstance(value, np.generic) else value
            if holds_arrays(value):
                return None, values
            key.append(key_of_scalar(value))
    return tuple(key), values


@functools.partial(Function, is_stencil=False, defaults={})
def copy(image: Any) -> Any:
    return image
