"""A pytest plugin that writes down what the compiler makes of every call in the tests.

Each commit has its own recorder, so this file may use the compiler's private names. Only the files
that it writes must stay comparable: see `compare.py`.
"""

import dataclasses
import functools
import hashlib
import json
import os
import sys
import threading
import traceback
import zlib
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

import tilewise as tw
from tilewise.call import kernel_plans, specialize
from tilewise.call.caches import CallCache, TraceCache
from tilewise.call.kernels import Launcher
from tilewise.plan.steps import HostLoop, source_of
from tilewise.runtime.cpu import llvm
from tilewise.runtime.cuda import nvrtc
from tilewise.targets import limits
from tilewise.targets.limits import H100

STORE, RECORD = Path(os.environ["REPLAY_STORE"]), Path(os.environ["REPLAY_RECORD"])
SHARE = int(os.environ["REPLAY_SHARE"])
TARGETS = {
    "avx512": (limits.AVX512_VBMI, "llvm"),
    "avx2": (limits.AVX2, "llvm"),
    "neon": (limits.NEON, "llvm"),
    "cuda": (H100, "cuda"),
    "metal": (limits.APPLE, "metal"),
    "mlx": (limits.APPLE, "mlx"),
    "wgsl": (limits.BASELINE, "wgsl"),
}
EXPORTS = {
    "cuda buffers": {"target": "cuda"},
    **{
        f"{target} {form}": {"target": target, **options}
        for target in ("metal", "wgsl")
        for form, options in [
            ("buffers", {}),
            ("textures", {"textures": True}),
            ("fragment", {"stage": "fragment"}),
        ]
    },
}

_plan = specialize.Specialization.plan
_plan_kernel = kernel_plans.KernelPlanner.plan
_planned, _launched, _exported, _tuned, _threaded, _filled = [], [], [], [], [], set()


def digest(text):
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]


def kept(path, make):
    """The bytes at `path`, which whichever process needs them first makes."""
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        partial.write_bytes(make())
        partial.replace(path)
    return path.read_bytes()


def stored(text):
    kept(STORE / "texts" / digest(text), lambda: zlib.compress(text.encode(errors="replace"), 1))
    return digest(text)


def or_refusal(make):
    """BLAS has no source, some tests forbid tracing, and many calls have no export."""
    try:
        return make()
    except (Exception, pytest.fail.Exception) as error:
        return f"refused: {type(error).__name__}"


def wrap(owner, name):
    """Replaces a function by the decorated one, which is given the original first."""

    def replace(wrapper):
        original = getattr(owner, name)
        replacement = functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k))
        setattr(owner, name, replacement)

    return replace


def note_thread():
    if threading.current_thread() is not threading.main_thread():
        _threaded.append(True)


def call_in_progress():
    """The function and its arguments. A wrapper round `__call__` would be traced as user's code."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code in (tw.Function.__call__.__code__, Launcher.__call__.__code__):
            own = frame.f_locals
            return own["self"], own["args"], own.get("options", own.get("named"))
    return None


def pytest_configure():
    # Hypothesis draws on the constants in the source, so an edit would change its examples.
    providers._get_local_constants = lambda: providers._local_constants

    def compile_once(original, *args):
        """Keyed by the source, so that it outlives changes to the compiler."""
        return kept(STORE / "objects" / digest(repr(args)), lambda: original(*args))

    @wrap(llvm, "prepare_object")
    def prepare_once(original, *args):
        return functools.partial(compile_once, lambda *args: original(*args)(), *args)

    wrap(nvrtc, "compile_cubin")(compile_once)

    def note_cache(original, cache, *args):
        _filled.add(cache)
        return original(cache, *args)

    wrap(CallCache, "add")(note_cache)
    wrap(TraceCache, "fetch")(note_cache)

    @wrap(specialize.Specialization, "plan")
    def note_plan(original, made, limits, request=None):
        stack = traceback.walk_stack(sys._getframe())
        _tuned.extend(frame.f_code for frame, _ in stack if frame.f_code is tw.tune.__code__)
        note_thread()
        _planned.append((made, limits, request, call_in_progress()))
        return original(made, limits, request)

    @wrap(kernel_plans.KernelPlanner, "plan")
    def note_launch(original, planner, operands, groups, threads, *args):
        _launched.append((planner, operands, groups, threads, call_in_progress()))
        return original(planner, operands, groups, threads, *args)

    @wrap(tw, "export")
    def note_export(original, *args, **options):
        _exported.append(original(*args, **options))
        return _exported[-1]


def pytest_runtest_setup():
    """Every test plans its own calls, whichever tests ran before it."""
    while _filled:
        for table in vars(_filled.pop()).values():
            if isinstance(table, dict):
                table.clear()
    for calls in (_threaded, _planned, _launched, _exported, _tuned):
        calls.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    finally:
        test = f"{item.path.name}::{item.nodeid.partition('::')[2]}"
        if isinstance(item, pytest.DoctestItem):  # functions move between modules
            test = (
                f"doctest::{item.name.rpartition('.')[2]} {digest(item.dtest.examples[-1].source)}"
            )
        entries = [] if _tuned else sorted(set(entries_of(test)))  # tuning follows the clock
        if _threaded:  # a race decides which call is the example, so only kernels are compared
            entries = [each for each in entries if ": " in each[0]]
        if entries or _tuned:
            (RECORD / f"{digest(test)}.json").write_text(json.dumps([test, entries]))


def entries_of(test):
    """What the last test made, each as a label, the digest of a text, and that of its cache key."""

    def share_of(forms, name):
        return [each for each in forms if int(digest(f"{test} {name} {each}"), 16) % SHARE == 0]

    planned, launched, exported = list(_planned), list(_launched), list(_exported)
    calls = {}
    for made, own, request, call in planned:
        name = made.traced.graph.name
        calls.setdefault((id(made.traced), bool(call)), call)
        if isinstance(own, limits.CpuLimits):
            yield from plan_entries(f"{name} as run", made, own, "llvm", request)
        for target in share_of(TARGETS, name):
            yield from plan_entries(f"{name} for {target}", made, *TARGETS[target], request)
    for planner, operands, groups, threads, call in launched:
        name = planner.definition.name
        calls.setdefault((planner, threads, bool(call)), call)
        for target in (each for each in share_of(TARGETS, name) if TARGETS[each][1] != "llvm"):
            text = functools.partial(launch_text, planner, operands, groups, threads, target)
            yield f"{name} for {target}", stored(or_refusal(text)), ""
    for function, args, options in filter(None, calls.values()):
        name = function.definition.name
        options = {keyword: value for keyword, value in options.items() if keyword != "device"}
        for form in share_of(EXPORTS, name):
            export = functools.partial(tw.export, function, *args, **options, **EXPORTS[form])
            yield f"{name} as {form}", stored(export_text(or_refusal(export))), ""
    for export in exported:
        yield "an export", stored(export_text(export)), ""


def plan_entries(label, made, limits, language, request):
    plan = or_refusal(lambda: _plan(made, limits, request))
    if isinstance(plan, str):
        yield label, stored(plan), ""
        return
    lines = [*step_lines(plan.steps), f"temporaries {plan.temporaries}", repr(plan.schedule)]
    yield label, stored("\n".join(lines)), digest(plan.key)
    for step in plan.kernels:
        key = digest(f"{language} {step.identity}")
        source = functools.partial(or_refusal, lambda step=step: step.source(language).text)
        text = kept(RECORD / "sources" / key, lambda source=source: stored(source()).encode())
        yield f"{label}: {step.name}", text.decode(), key


def step_lines(steps):
    for step in steps:
        if isinstance(step, HostLoop):
            yield f"{step.count} times, swapping {step.swaps}:" + f" {step.until}" * bool(
                step.until
            )
            yield from (f"  {line}" for line in step_lines(step.steps))
        else:
            given = ", ".join(each.name for each in step.sources)
            yield f"{step.name}({given}) {dispatch_text(step.dispatch)}"


def dispatch_text(dispatch):
    _, *numbers = (getattr(dispatch, each.name) for each in dataclasses.fields(dispatch))
    return f"{len(dispatch.parameters)} parameters {numbers}"


def launch_text(planner, operands, groups, threads, target):
    limits, language = TARGETS[target]
    plan = _plan_kernel(planner, operands, groups, threads, limits)
    return f"{dispatch_text(plan.dispatch)}\n{source_of(plan.kernel, language, limits).text}"


def export_text(export):
    return export if isinstance(export, str) else f"{export.source}\n{export.swift}"
