"""What a function takes from outside itself: after a change it agrees with Python, or is refused.

Each program defines `gain()`, and has a line of dashes before the statements that change it.
"""

import functools
import itertools
import os
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewise as tw
from tilewise.call import specialize

ONES = np.ones(3, np.float32)
IMPORTS = """
import abc, argparse, array, collections, contextlib, contextvars, copy, ctypes, dataclasses
import datetime, decimal, enum, fractions, functools, io, itertools, json, logging, math, operator
import os, pathlib, queue, random, re, sys, threading, time, types, typing, warnings, weakref
import numpy as np
import tilewise as tw
class Box: pass
box = Box()
box.x = 2
"""


def table(text):
    """By name, each program and its change."""
    entries = (each.partition("\n") for each in text.split("\n# ")[1:])
    return {name: body.partition("---\n")[::2] for name, _, body in entries}


GUARDED = table("""
# a class attribute, shadowed
class A: x = 2
a = A()
def gain(): return a.x
---
a.x = 3
# an inherited attribute
class A: x = 2
class B(A): pass
b = B()
def gain(): return b.x
---
A.x = 3
# an attribute that a subclass comes to override
class A: x = 2
class B(A): pass
def gain(): return B.x
---
B.x = 3
# a method, shadowed
class A:
    def get(self): return 2
a = A()
def gain(): return a.get()
---
a.get = lambda: 3
# a new class
class A: x = 2
class B: x = 3
a = A()
def gain(): return a.x
---
a.__class__ = B
# new bases
class A: x = 2
class B: x = 3
class C(A): pass
def gain(): return C.x
---
C.__bases__ = (B,)
# a new dict of attributes
def gain(): return box.x
---
box.__dict__ = {"x": 3}
# a property
class A:
    @property
    def y(self): return box.x
a = A()
def gain(): return a.y
---
box.x = 3
# a cached property
class A:
    @functools.cached_property
    def y(self): return box.x
a = A()
def gain(): return a.y
---
box.x = 3
del a.y
# a descriptor
class D:
    def __get__(self, owner, kind): return box.x
class A: y = D()
def gain(): return A().y
---
box.x = 3
# an inherited slot
class A: __slots__ = ("x",)
class B(A): __slots__ = ()
b = B()
b.x = 2
def gain(): return b.x
---
b.x = 3
# an empty slot
class A: __slots__ = ("x",)
a = A()
def gain(): return getattr(a, "x", 2)
---
a.x = 3
# __getattr__
class A:
    def __getattr__(self, name):
        if name != "y": raise AttributeError(name)
        return getattr(box, chr(ord(name) - 1))
a = A()
def gain(): return a.y
---
box.x = 3
# a metaclass
class M(type): x = 2
class A(metaclass=M): pass
def gain(): return A.x
---
M.x = 3
# an operator
class A:
    def __rmul__(self, other): return other * box.x
a = A()
def gain(): return 1 * a
---
box.x = 3
# a missing attribute
def gain(): return getattr(box, "y", 2)
---
box.y = 3
# a computed name
box.x1 = 2
def gain(): return getattr(box, f"x{1}")
---
box.x1 = 3
# vars
def gain(): return sum(vars(box).values())
---
box.y = 1
# attrgetter
get = operator.attrgetter("x")
def gain(): return get(box)
---
box.x = 3
# a class pattern
def gain():
    match box:
        case Box(x=x): return x
---
box.x = 3
# a dataclass, read whole
a = dataclasses.make_dataclass("A", ["x"], namespace={"__module__": __name__})(2)
def gain(): return dataclasses.astuple(a)[0]
---
a.x = 3
# a list in a named tuple
a = collections.namedtuple("A", "x")([2])
def gain(): return a.x[0]
---
a.x[0] = 3
# a list in an enum
class A(enum.Enum): B = [2]
def gain(): return A["B"].value[0]
---
A.B.value[0] = 3
# a namespace of options
a = argparse.Namespace(x=2)
def gain(): return a.x
---
a.x = 3
# a deque
a = collections.deque([2], 1)
def gain(): return a[0]
---
a.append(3)
# a set
a = {1, 2}
def gain(): return len(a)
---
a.add(3)
# a bytearray
a = bytearray([2])
def gain(): return a[0]
---
a[0] = 3
# an array.array
a = array.array("f", [2])
def gain(): return a[0]
---
a[0] = 3
# a memoryview
a = bytearray([2])
view = memoryview(a)
def gain(): return view[0]
---
a[0] = 3
# a C number
a = ctypes.c_int(2)
def gain(): return a.value
---
a.value = 3
# an array of objects
a = np.array([box])
def gain(): return a[0].x
---
box.x = 3
# a record
a = np.array([(2,)], [("x", "i4")])
record = a[0]
def gain(): return int(record["x"])
---
a["x"] = 3
# a polynomial
a = np.poly1d([2, 0])
def gain(): return float(a(1))
---
a[1] = 3
# a tw.Array
b = np.array([2.0])
a = tw.asarray(b, "cpu")
def gain(): return float(np.asarray(a)[0])
---
np.asarray(a)[0] = 3
# a ChainMap
first = {}
a = collections.ChainMap(first, {"x": 2})
def gain(): return a["x"]
---
first["x"] = 3
# a UserDict
class A(collections.UserDict): pass
a = A(x=2)
def gain(): return a["x"]
---
a["x"] = 3
# an OrderedDict
a = collections.OrderedDict(x=2, y=3)
def gain(): return [*a.values()][0]
---
a.move_to_end("x")
# a mapping proxy
b = {"x": 2}
a = types.MappingProxyType(b)
def gain(): return a["x"]
---
b["x"] = 3
# a dict's view
b = {"x": 2}
a = b.values()
def gain(): return sum(a)
---
b["x"] = 3
# os.environ
def gain(): return int(os.environ.get("CAPTURED_GAIN", 2))
---
os.environ["CAPTURED_GAIN"] = "3"
# os.getenv
from os import getenv
def gain(): return int(getenv("CAPTURED_GAIN", 2))
---
os.environ["CAPTURED_GAIN"] = "3"
# a context variable
a = contextvars.ContextVar("a", default=2)
def gain(): return a.get()
---
a.set(3)
# a thread-local
a = threading.local()
a.x = 2
def gain(): return a.x
---
a.x = 3
# a weak reference
a = weakref.ref(box)
def gain(): return a().x
---
box.x = 3
# a module's attribute
a = types.ModuleType("options")
a.x = 2
def gain(): return a.x
---
a.x = 3
# a module imported in the function
x = 2
def gain():
    import captured_program
    return captured_program.x
---
x = 3
# a module imported by its name
import importlib
x = 2
def gain(): return importlib.import_module("captured_program").x
---
x = 3
# a module's __getattr__
a = types.ModuleType("options")
a.__getattr__ = lambda name: box.x if name == "y" else getattr(math, name)
def gain(): return a.y
---
box.x = 3
# a library's attribute
patch.setattr(sys, "argv", ["a", "2"])
def gain(): return int(sys.argv[1])
---
sys.argv[1] = "3"
# a library's function, patched
def gain(): return math.cbrt(8)
---
patch.setattr(math, "cbrt", lambda x: 3)
# a built-in, shadowed
def gain(): return abs(2)
---
def abs(x): return 3
# a function's attribute
def gain(): return gain.x
gain.x = 2
---
gain.x = 3
# a default
def gain(x=2): return x
---
gain.__defaults__ = (3,)
# a keyword's default
def gain(*, x=2): return x
---
gain.__kwdefaults__["x"] = 3
# a partial
gain = functools.partial(lambda x: x, x=2)
---
gain.keywords["x"] = 3
# a bound method
class A:
    def get(self): return self.x
a = A()
a.x = 2
gain = a.get
---
a.x = 3
# a built-in method
b = {"x": 2}
get = b.get
def gain(): return get("x")
---
b["x"] = 3
# a cached function, cleared
path.write_text("2")
@functools.lru_cache(4)
def gain(): return int(path.read_text())
---
path.write_text("3")
gain.cache_clear()
gain()
# a cached function's list
made = functools.cache(lambda: [2])
def gain(): return made()[0]
---
made()[0] = 3
# a generator function
def each(): yield box.x
def gain(): return sum(each())
---
box.x = 3
# a context manager
@contextlib.contextmanager
def opened(): yield box.x
def gain():
    with opened() as x: return x
---
box.x = 3
# single dispatch
pick = functools.singledispatch(lambda a: 0)
pick.register(int, lambda a: box.x)
def gain(): return pick(1)
---
box.x = 3
# a vectorized function
each = np.vectorize(lambda a: a * box.x)
def gain(): return int(each(1))
---
box.x = 3
# a ufunc made of a function
each = np.frompyfunc(lambda a: a * box.x, 1, 1)
def gain(): return each(1)
---
box.x = 3
# a mock
from unittest import mock
a = mock.Mock(x=2)
def gain(): return a.x
---
a.x = 3
# a Pillow image
from PIL import Image
a = Image.new("L", (1, 1), 2)
def gain(): return a.getpixel((0, 0))
---
a.putpixel((0, 0), 3)
# a function that claims another signature
import inspect
def gain(*args): return box.x + len(args)
gain.__signature__ = inspect.signature(lambda: 0)
---
box.x = 3
# a SciPy interpolator
from scipy.interpolate import PPoly
a = PPoly([[2.0]], [0, 1])
def gain(): return float(a(0.5))
---
a.c[0] = 3
""")

OF_FRAMEWORKS = table("""
# torch: a tensor, through its storage
a = torch.tensor([2.0])
def gain(): return float(a[0])
---
a.numpy()[0] = 3
# torch: a bfloat16 tensor
a = torch.tensor([2.0], dtype=torch.bfloat16)
def gain(): return a.item()
---
a += 1
# torch: a parameter
a = torch.nn.Parameter(torch.tensor(2.0))
def gain(): return a.item()
---
a.data += 1
# torch: a module's parameter, replaced
a = torch.nn.PReLU(init=2)
def gain(): return a.weight.item()
---
a.weight = torch.nn.Parameter(torch.tensor([3.0]))
# torch: a module, called
class A(torch.nn.Module):
    def forward(self, x): return -self.inner(x)
a = A()
a.inner = torch.nn.PReLU(init=2)
def gain(): return a(-torch.ones(1)).item()
---
a.inner.weight.data += 1
# mlx.core: an array
a = mlx.core.array([2.0])
def gain(): return a[0].item()
---
a[0] = 3
# pandas: a frame
a = pandas.DataFrame({"x": [2.0]})
def gain(): return float(a["x"].sum())
---
a.loc[0, "x"] = 3
# pandas: a series
a = pandas.Series({"x": 2.0})
def gain(): return float(a.x)
---
a["x"] = 3
""")

REFUSED = table("""
# the clock
def gain(): return time.time()  # here
# the date
def gain(): return datetime.datetime.now().second  # here
# the clock, in a property
class A:
    @property
    def y(self): return time.monotonic()  # here
def gain(): return A().y
# the clock, imported in a generator
def each():
    from time import perf_counter  # here
    yield perf_counter()
def gain(): return sum(each())
# the clock, in a table
clocks = {"wall": time.time}
class A:
    def __init__(self): self.t = clocks["wall"]()  # here
def gain(): return A().t
# input
def gain(): return int(input())  # here
# a file
def gain(): return int(open(path).read())  # here
# a path
path.write_text("2")
def gain(): return int(path.read_text())  # here
# whether a file exists
def gain(): return os.path.exists(path) + 2  # here
# a file, through NumPy
def gain(): return float(np.loadtxt(path))  # here
# a file, in a constructor
path.write_text("2")
class A:
    def __init__(self): self.x = float(np.loadtxt(path))  # here
def gain(): return A().x
# an open file
lines = io.StringIO("2\\n" * 9)
def gain():
    for line in lines: return int(line)  # here
# an iterator
counter = itertools.count()
def gain(): return next(counter)  # here
# a queue
a = queue.Queue()
def gain(): return a.qsize()  # here
# the process
def gain(): return os.getpid()  # here
# the system's random numbers
def gain(): return os.urandom(1)[0]  # here
# a shared generator, in a property
rng = np.random.default_rng(0)
class A:
    @property
    def y(self): return rng.random()  # here
def gain(): return A().y
# an unseeded generator, in a property
class A:
    @property
    def y(self): return np.random.default_rng().random()  # here
def gain(): return A().y
# SciPy's random numbers
from scipy import stats
def gain(): return stats.norm.rvs()  # here
# an image
path = path.with_suffix(".png")
tw.imwrite(path, np.ones((2, 2), np.uint8))
def gain(): return tw.imread(path).max()  # here
# a pointer
a = ctypes.pointer(ctypes.c_int(2))
def gain(): return a[0]  # here
""")

STEADY = table("""
# enums, dataclasses and named tuples
class A(enum.IntFlag): B = 1; C = 2
@dataclasses.dataclass(frozen=True, slots=True)
class D: x: int = 1
class E(typing.NamedTuple): x: int
d, e = D(), E(1)
def gain(): return int(A.B | A(2)) + dataclasses.replace(d, x=2).x + e._replace(x=3).x + E(1).x
# exact numbers, dates and patterns
a, b = fractions.Fraction(1, 2), decimal.Decimal(2)
c, d = datetime.date(2000, 1, 2), re.compile("a")
def gain(): return float(a * 2) + int(b) + c.day + len(d.findall("aa")) + len(path.stem)
# NumPy's and SciPy's weights
from scipy import signal, special, stats
def gain():
    window = signal.get_window("hann", 5) * special.comb(4, np.r_[:5])
    return float(window @ stats.norm.pdf(np.mgrid[:5]))
# other libraries' weights
import cv2, skimage.morphology
def gain(): return float(cv2.getGaussianKernel(3, 1)[0, 0] + skimage.morphology.disk(2).sum())
# a library that loads lazily and reflects, beside a counter
import skimage
box.frame = 0
def gain(): return float(skimage.filters.window("hann", 5)[box.x])
---
box.frame += 1
# seeded generators
from scipy import stats
def gain():
    drawn = stats.norm.rvs(random_state=1) + np.random.RandomState(1).rand()
    return drawn + np.random.default_rng(1).random() + random.Random(1).random()
# functions that are named like a library's
@functools.cache
def load(): return 2
class now(list): pass
def gain(): return load() + len(now())
# a local variable's annotation
def gain():
    x: OnlyForTypeCheckers = 2
    return x
# logs, warnings and print
log = logging.getLogger("captured")
def gain():
    log.warning("compiling %s", box)
    print("compiling", file=sys.stderr)
    with warnings.catch_warnings(action="ignore"): warnings.warn("compiling")
    return 2
---
log.info("between calls")
# the clock, on a line that does not run
VERBOSE = False
def gain():
    if VERBOSE:
        print(time.time())
    return 2
# an attribute that is named like a library's function
box.load = 4
def gain(): return np.sqrt(box.load)
# an object's other attributes
class A:
    def __init__(self):
        self.x, self.frame, self.lock, self.started = 2, 0, threading.Lock(), time.time()
        self.items = iter("ab")
    def get(self):
        with self.lock: return getattr(self, "x", 1)
a = A()
gain = a.get
---
a.frame += 1
a.other = next(a.items)
# a table's other entries
options = {"x": 2, "clock": time.time, "items": iter("ab")}
def gain(): return options["x"]
# a file that a cached function has read
path.write_text("2")
@functools.cache
def stored(name): return float(np.loadtxt(path))
def gain(): return stored("a")
---
stored("b")
# the same number again
box.x = 2.5
def gain(): return box.x
---
box.x = float("2.5")
""")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a program in a module, from a file or without source, and gives the module."""
    module = types.ModuleType("captured_program")
    module.patch, module.path = monkeypatch, tmp_path / "gain.txt"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(IMPORTS, vars(module))

    def run(text, has_source=False):
        file = tmp_path / "program.py"
        if has_source:
            file.write_text(text)
        exec(compile(text, str(file) if has_source else "<typed>", "exec"), vars(module))
        return module

    yield run
    os.environ.pop("CAPTURED_GAIN", None)


@pytest.fixture
def forbid_tracing(monkeypatch):
    return lambda: monkeypatch.setattr(specialize, "trace", lambda *_: pytest.fail("traced again"))


SCALED = "scaled = tw.stencil(lambda a: a[0] * gain())\n"
with_and_without_source = pytest.mark.parametrize("has_source", [True, False])


def check_change(run, forbid_tracing, program, change, has_source):
    module = run(program + SCALED, has_source)
    assert module.scaled(ONES)[0] == module.gain() == 2
    run(change)
    assert module.scaled(ONES)[0] == module.gain() == 3
    forbid_tracing()
    assert module.scaled(ONES)[0] == 3


@with_and_without_source
@pytest.mark.parametrize("name", GUARDED)
def test_a_change_is_seen_by_the_next_call(name, has_source, run, forbid_tracing):
    check_change(run, forbid_tracing, *GUARDED[name], has_source)


@with_and_without_source
@pytest.mark.parametrize("name", OF_FRAMEWORKS)
def test_a_change_to_another_librarys_object_is_seen(name, has_source, run, forbid_tracing):
    library = name.partition(":")[0]
    pytest.importorskip(library)
    run(f"import {library}")
    check_change(run, forbid_tracing, *OF_FRAMEWORKS[name], has_source)


@with_and_without_source
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_checked_is_refused_at_its_line(name, has_source, run):
    program = REFUSED[name][0] + "\n"
    module = run(program + SCALED, has_source)
    number = program[: program.index("# here")].count("\n") + 1
    with pytest.raises(tw.LanguageError, match=f"pass it as an argument\n.*, line {number}\\b"):
        module.scaled(ONES)


@with_and_without_source
@pytest.mark.parametrize("name", STEADY)
def test_what_has_not_changed_compiles_once(name, has_source, run, forbid_tracing):
    program, meanwhile = STEADY[name]
    module = run(f"{program}\n{SCALED}", has_source)
    assert module.scaled(ONES)[0] == pytest.approx(module.gain())
    forbid_tracing()
    run(meanwhile)
    assert module.scaled(ONES)[0] == pytest.approx(module.gain())


class Settings:
    gain = 2


@tw.kernel
def scaling_kernel(a, out, read: tw.Const):
    x = tw.position()
    out[x] = a[x] * read()


def in_a_kernel(read):
    out = np.zeros_like(ONES)
    scaling_kernel[1, 3](ONES, out, read, device="simulator")
    return out


def on_tiles(read):
    def scaled(tile):
        result = tw.local(3, tile.dtype)
        for x in tw.parallel(3):
            result[x] = tile[x] * read()
        return result

    return functools.partial(tw.map_tiles, scaled, ONES, 3)


def on_chunks(read):
    dask = pytest.importorskip("dask.array")
    scaled = tw.stencil(lambda a: a[0] * read())
    return lambda: scaled(dask.from_array(ONES, 2)).compute()


def with_ones(function, *before):
    return functools.partial(function, *before, ONES)


FORMS = {
    "fused": lambda read: with_ones(tw.fuse(lambda a: a * read())),
    "stage": lambda read: with_ones(
        tw.fuse(lambda inner, a: inner(a)), tw.stencil(lambda a: a[0] * read())
    ),
    "sweep": lambda read: functools.partial(
        tw.sweep(lambda above, a: above[0] + a[0, 0] * read()), ONES[None]
    ),
    "iterate": lambda read: with_ones(tw.iterate, lambda a: a * read(), 1),
    "reduce": lambda read: functools.partial(
        tw.reduce, ONES, lambda a, b: tw.minimum(a + b, read()), identity=0
    ),
    "scan": lambda read: functools.partial(
        tw.scan, ONES, lambda a, b: tw.minimum(a + b, read()), identity=0
    ),
    "tiles": on_tiles,
    "kernel": lambda read: functools.partial(in_a_kernel, read),
    "dask": on_chunks,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_function_sees_a_change(form):
    settings = Settings()
    call = FORMS[form](lambda: settings.gain)
    assert [np.max(call()) for _ in range(2)] == [2, 2]
    settings.gain = 3
    assert np.max(call()) == 3


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_function_refuses_the_clock(form):
    class Clock:
        @property
        def now(self):
            return time.time()

    with pytest.raises(tw.LanguageError, match=r"(?s)pass it as an argument.*return time.time"):
        FORMS[form](lambda: Clock().now)()


ARGUMENTS = table("""
# an object
class A: x = 2
given = A()
---
given.x = 3
# an object's class
class A: x = 2
given = A()
---
A.x = 3
# a class
class given: x = 2
---
given.x = 3
# the class of a named tuple
class A(collections.namedtuple("A", "y")): x = 2
given = A(0)
---
A.x = 3
# an enum's member
class A(enum.IntEnum): B = 0
given = A.B
given.x = 2
---
given.x = 3
# a dict with attributes
class A(dict): pass
given = A()
given.x = 2
---
given = A()
given.x = 3
# a dict of its own attributes
class A(dict):
    def __init__(self): self.__dict__ = self
given = A()
given.x = 2
---
given["x"] = 3
# an equal object
@dataclasses.dataclass(unsafe_hash=True)
class A: x: int = dataclasses.field(compare=False)
given = A(2)
---
given = A(3)
# an equal object that holds itself
class A:
    def __init__(self, x): self.x, self.me = x, self
    def __eq__(self, other): return True
    def __hash__(self): return 0
given = A(2)
---
given = A(3)
# a module
given = types.ModuleType("options")
given.x = 2
---
given.x = 3
""")


@pytest.mark.parametrize("annotation", ["", ": tw.Const"])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_change_to_an_argument_is_seen(name, annotation, run, forbid_tracing):
    program, change = ARGUMENTS[name]
    module = run(f"{program}def scaled(a, options{annotation}): return a[0] * options.x", True)
    scaled = tw.stencil(module.scaled)
    assert scaled(ONES, module.given)[0] == 2
    run(change)
    assert scaled(ONES, module.given)[0] == 3
    forbid_tracing()
    assert scaled(ONES, module.given)[0] == 3


def test_a_new_default_is_seen():
    def scaled(a, gain=2, *, offset=0):
        return a[0] * gain + offset

    compiled = tw.stencil(scaled)
    assert compiled(ONES)[0] == tw.iterate(compiled, 1, ONES)[0] == 2
    scaled.__defaults__ = (3,)
    assert compiled(ONES)[0] == tw.iterate(compiled, 1, ONES)[0] == 3
    scaled.__kwdefaults__["offset"] = 10
    assert compiled(ONES)[0] == 13


def test_each_thread_has_its_own_locals():
    local = threading.local()
    scaled = tw.stencil(lambda a: a[0] * local.gain)

    def call_with(gain):
        local.gain = gain
        return scaled(ONES)[0]

    with ThreadPoolExecutor(1) as other:
        assert [call_with(2), other.submit(call_with, 3).result(), scaled(ONES)[0]] == [2, 3, 2]


def test_an_array_on_a_gpu_is_watched(cuda):
    torch = pytest.importorskip("torch")
    gain = torch.nn.Parameter(torch.tensor([2.0], device="cuda"))
    scaled = tw.stencil(lambda a: a[0] * gain.item())
    assert scaled(ONES)[0] == 2
    gain.data += 1
    assert scaled(ONES)[0] == 3


def test_a_captured_array_does_not_lose_its_gradient():
    mx = pytest.importorskip("mlx.core")

    def loss(weights):
        return tw.fuse(lambda a: tw.correlate(a, weights))(mx.ones(3)).sum()

    with pytest.raises(tw.LanguageError, match="pass it as an argument"):
        mx.grad(loss)(mx.ones(3))


def test_a_debugger_is_put_back():
    gains, before = itertools.count(), sys.gettrace()

    def debugger(*event):
        return None

    sys.settrace(debugger)
    try:
        with pytest.raises(tw.LanguageError):
            tw.stencil(lambda a: a[0] * next(gains))(ONES)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
