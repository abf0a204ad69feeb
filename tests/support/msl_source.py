"""Reading Metal source: its entry points, the rules that Clang cannot check, and its spelling as
C++ for OpenCL and as plain C++.
"""

import re
from typing import NamedTuple

MOST_BOUND = {"buffer": 31, "threadgroup": 31, "texture": 128}
# These must all have the same number of components.
POSITIONS = {
    "thread_position_in_threadgroup": "Gpu::position()",
    "threadgroup_position_in_grid": "Gpu::group",
    "thread_position_in_grid": "(Gpu::group * Gpu::shape + Gpu::position())",
    "threads_per_threadgroup": "Gpu::shape",
    "threadgroups_per_grid": "Gpu::groups",
    "threads_per_grid": "(Gpu::groups * Gpu::shape)",
}
INDICES = {
    "thread_index_in_threadgroup": "Gpu::current",
    "thread_index_in_simdgroup": "Gpu::current % Gpu::SIMD_WIDTH",
    "simdgroup_index_in_threadgroup": "Gpu::current / Gpu::SIMD_WIDTH",
    "simdgroups_per_threadgroup": "(Gpu::threads - 1) / Gpu::SIMD_WIDTH + 1",
    "threads_per_simdgroup": "Gpu::SIMD_WIDTH",
}
_RESOURCES = {
    "buffer": r"(const )?(device (const )?\w+[&*]|constant \w+[&*])",
    "texture": r"(const )?texture2d(_array)?<.*>",
}
_TYPES_BY_STAGE = {
    "kernel": {
        **_RESOURCES,
        "threadgroup": r"threadgroup \w+\*",
        **dict.fromkeys(POSITIONS, "(uint|ushort)[23]?"),
        **dict.fromkeys(INDICES, "uint|ushort"),
    },
    "vertex": {"vertex_id": "uint|ushort"},
    "fragment": {**_RESOURCES, "position": "float4"},
}
_SCALAR = "(?:bool|u?char|u?short|u?int|u?long|half|float)"
_NUMBER = rf"(?:packed_)?{_SCALAR}[234]?"
_FUNCTION = re.compile(
    r"^(?:\[\[max_total_threads_per_threadgroup\((?P<threads>[^\n]*?)\)\]\]\s)?"
    r"(?P<stage>kernel|fragment|vertex) (?P<result>\w+) (?P<name>\w+)\((?P<listed>.*?)\) \{$",
    re.M | re.S,
)
_ATTRIBUTED = re.compile(r"(\w[^\[\];]*?) (\w+) \[\[(\w+)(?:\((\d+)\))?\]\]")
_STRUCT = re.compile(r"^struct (\w+) \{(.*?)\};", re.M | re.S)
_SWIZZLE = re.compile(r"(\w*)\.([xyzw]{2,4}|[rgba]{2,4})\b(?=(\s*[-+*/&|^]?=(?!=))?)")
_DECLARATOR = r"\w+(?:\[[^\]]+\])*"
_SHARED = re.compile(rf"(alignas\(\d+\) )?threadgroup (\w+) ({_DECLARATOR}(?:, {_DECLARATOR})*);")
_THREADS_ARRAY = re.compile(rf"^ +(?:alignas\(\d+\) )?{_NUMBER} (\w+)(?:\[[^\]]+\])+;", re.M)
_NO_ADDRESS_SPACE = re.compile(rf"(?:^|[(,;{{])\s*(?:const )?{_NUMBER}(?:[&*]| \([&*])", re.M)


class Rejected(Exception):
    pass


class Attributed(NamedTuple):
    """An argument, or a member of a struct."""

    kind: str
    name: str
    attribute: str
    number: int


class Function(NamedTuple):
    stage: str
    result: str
    arguments: list[Attributed]
    results: list[Attributed]
    most_threads: str | None


def without_comments(text):
    return re.sub(r"//.*", "", text)


def _attributed(text):
    return [Attributed(*each[:3], int(each[3] or 0)) for each in _ATTRIBUTED.findall(text)]


def functions(text):
    """The entry points, by name. A result that is no struct is a member with no name."""
    text, found = without_comments(text), {}
    structs = dict(_STRUCT.findall(text))
    for each in _FUNCTION.finditer(text):
        stage, result = each["stage"], each["result"]
        whole = Attributed(result, "", "position" if stage == "vertex" else "color", 0)
        results = _attributed(structs[result]) if result in structs else [whole]
        if each["name"] in found:
            raise Rejected(f"{each['name']} is defined twice")
        arguments = _attributed(each["listed"])
        found[each["name"]] = Function(stage, result, arguments, results, each["threads"])
    return found


def check_rules(text):
    if not text.isascii():
        raise Rejected("PyTorch takes only ASCII source")
    if bare := _NO_ADDRESS_SPACE.search(without_comments(text)):
        raise Rejected(f"a pointer or reference needs an address space: {bare[0]}")
    for function in functions(text).values():
        arguments = function.arguments
        if len({(each.attribute, each.number) for each in arguments}) < len(arguments):
            raise Rejected("an attribute is repeated")
        for kind, _, attribute, number in arguments:
            pattern = _TYPES_BY_STAGE[function.stage].get(attribute, "")
            if not re.fullmatch(pattern, kind) or number >= MOST_BOUND.get(attribute, 1):
                raise Rejected(f"{kind} cannot be [[{attribute}]] {number}")
        if len({lanes_of(each.kind) for each in arguments if each.attribute in POSITIONS}) > 1:
            raise Rejected("a kernel's positions and sizes differ in their number of components")
        if (function.stage == "kernel") != (function.result == "void"):
            raise Rejected(f"a {function.stage} function cannot return {function.result}")


def lanes_of(kind):
    return int(kind[-1]) if kind[-1].isdigit() else 1


def _as_cpp(text):
    """Without comments, and with what C++ classes cannot do for vectors spelled out."""
    text = without_comments(text)
    structs = "|".join(name for name, _ in _STRUCT.findall(text))
    with_members = set(re.findall(rf"\b(?:{structs})&? (\w+)", text)) if structs else ()

    def swizzle(found):
        owner, letters, is_assigned = found.groups()
        if owner in with_members:
            return found[0]
        lanes = ", ".join(str("xyzwrgba".index(each) % 4) for each in letters)
        return f"{owner}.{'swizzled' if is_assigned else 'swizzle'}<{lanes}>()"

    text = re.sub(rf"(^constant|constexpr) ({_SCALAR}[234] )", r"const \2", text, flags=re.M)
    return _SWIZZLE.sub(swizzle, text)


def as_opencl(text):
    """OpenCL has no graphics stages, and restricts kernels' arguments but not their variables."""

    def heading(function):
        if function["stage"] != "kernel":
            return f"{function['result']} {function['name']}({function['listed']}) {{"
        arguments = _attributed(function["listed"])
        declared = " ".join(f"{kind} {name} = Given<{kind}>();" for kind, name, *_ in arguments)
        limit = f"static_assert({function['threads'] or 1} <= 1024);"
        lines = "\n" * function[0].count("\n")
        start = f"template <class T> T Given(); {limit} kernel void {function['name']}()"
        return f"{start} {{ {declared}{lines}"

    return re.sub(r"(?<=\s[?:])\s", r" Gpu::Value() =\g<0>", _FUNCTION.sub(heading, _as_cpp(text)))


def as_cpp(text):
    """Arrays that are given no values start out poisoned."""

    def shared(found):
        names = re.findall(r"(\w+)(?:\[[^\]]+\])*", found[3])
        each = "{{ static ulong LastGroup; Gpu::share(&{0}, sizeof {0}, LastGroup); }}"
        return f"{found[1] or ''}static {found[2]} {found[3]}; {' '.join(map(each.format, names))}"

    text = _as_cpp(text)
    structs = [each.span() for each in _STRUCT.finditer(text)]

    def poisoned(found):
        is_member = any(start < found.start() < stop for start, stop in structs)
        return found[0] + f" Gpu::poison({found[1]}, sizeof {found[1]});" * (not is_member)

    text = _SHARED.sub(shared, _THREADS_ARRAY.sub(poisoned, text))
    text = re.sub(r"\bconst constant\b", "constant", text)
    return text.replace("[[threadgroup(", "[[buffer(")  # the word is a macro there
