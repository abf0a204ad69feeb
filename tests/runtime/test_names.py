"""No name in a user's Python breaks generated source, in any language."""

import functools
import keyword
import os
import re

import numpy as np
import pytest
from pygments import lexer, lexers

import tilewise as tw
from tests.support import msl
from tests.support.random_programs import run
from tilewise.language.definition import KEYWORDS
from tilewise.runtime.cuda import nvrtc

IMG = np.arange(12, dtype=np.uint8).reshape(3, 4)
AWKWARD = (
    "größe grösse 速度 距离 Größe _ __x x_ X x1 x_1 NULL INFINITY threadIdx M_PI errno".split()
)
AWKWARD += ["a" * 300, "a" * 300 + "b", "f_kernel", "f_vertex", "f_fragment", "Parameters"]


def as_variables(names):
    """Each is read twice, so that it keeps its name in the source."""
    lines = ["def f(image):", "    running = np.exp(image[0, 1] * 0.0) + image[1, 0] % 2.5"]
    for name in names:
        lines += [f"    {name} = running + 1", f"    running = {name} + {name} * 0.001"]
    return "\n".join([*lines, "    return np.minimum(running, np.tanh(running) * 1e6)"])


def as_parameters(names):
    return (
        f"def f(image, {', '.join(names)}):\n    return image[0, 1] + np.sum([{', '.join(names)}])"
    )


def as_arrays(names):
    lines = ["def f(image):", "    running = tw.simd_sum(tw.position() % 1) + image[0, 0] % 2.5"]
    for name in names:
        lines += [f"    {name} = tw.threadgroup(1)", f"    {name}[0] = running + 1"]
        lines += [f"    running = {name}[0]"]
    return "\n".join(
        [*lines, "    tw.barrier()", "    image[0, 1] = np.exp(-running) + running / 9"]
    )


def call_with(write, names):
    function = run(write(names), f"<{write.__name__} {len(names)}>", {"np": np, "tw": tw})["f"]
    if write is as_arrays:
        return tw.kernel(function)[1, 1], IMG.copy()
    return tw.stencil(function), IMG, *[1.0] * len(names) * (write is as_parameters)


def keywords_of(language):
    """Those that Pygments knows."""
    kinds = type(lexers.get_lexer_by_name(language)).__mro__
    states = (state for kind in kinds for state in vars(kind).get("tokens", {}).values())
    rules = (rule for state in states for rule in state if type(rule) is tuple)
    lists = (r[0].words for r in rules if type(r[0]) is lexer.words and "Keyword" in str(r[1]))
    return [word for words in lists for word in words]


@functools.cache
def risky_names():
    """Every word of the source that we generate, and keywords: a few, or in a long run all."""
    every = 1 if "TILEWISE_TEST_EXAMPLES" in os.environ else 15
    text = " ".join(w for each in ("cpp", "swift", "wgsl") for w in keywords_of(each)[::every])
    for write in (as_variables, as_arrays):
        for target in ("metal", "cuda", "wgsl"):
            text += re.sub("//.*", " ", str(tw.export(*call_with(write, ["v"]), target=target)))
    taken = {*keyword.kwlist, *KEYWORDS, "halo", "image", "running", "np", "tw"}
    taken.add("read_write")  # a keyword only to the OpenCL that checks Metal source
    return sorted({*re.findall(r"\b[a-z][a-z_0-9]*\b", text), *AWKWARD} - taken)


def result_of(function, *args, **options):
    result = function(*args, **options)
    return args[0] if result is None else result


@pytest.mark.parametrize("write", [as_variables, as_parameters, as_arrays])
def test_every_risky_name(webgpu, dawn, write):
    names = risky_names()
    assert {"let", "select", "threadgroup", "kernel", "float", "func"} <= set(names)
    call = functools.partial(call_with, write, names)
    exact = result_of(*call(), device="cpu")
    np.testing.assert_allclose(result_of(*call(), device=webgpu), exact, rtol=1e-4)
    metal, cuda, wgsl = (tw.export(*call(), target=each) for each in ("metal", "cuda", "wgsl"))
    msl.check(str(metal))
    assert nvrtc.compile_cubin(str(cuda), "sm_80")
    assert dawn.complaint(wgsl) is None
    assert not set(metal.parameters) & {"func", "guard", "let", "encoder", "subscript"}


@pytest.mark.parametrize("name", ["f_vertex", "f_fragment", "pixel"])
def test_a_textures_name(dawn, name):
    function = run(f"def f({name}):\n    return {name}[0, 1]", f"<{name}>", {})["f"]
    exported = tw.export(tw.stencil(function), IMG, target="wgsl", stage="fragment", dtype="u1")
    assert dawn.complaint(exported) is None
