"""The GLSL ES 3.00 dialect: pixel shaders, one for each pass, chosen by a macro."""

from dataclasses import dataclass

from tilewise.codegen import bits
from tilewise.codegen.clike import ON_VECTORS, Helper
from tilewise.codegen.graphics import GraphicsPrinter, Slot
from tilewise.codegen.shader import Texture, attachments, split_position
from tilewise.codegen.terms import ZERO, Term, TermFunction
from tilewise.codegen.words import HELD_AS
from tilewise.dtypes import BOOL, F32, I32, U32, DType
from tilewise.ir import build
from tilewise.ir.expr import MATHS, Expr
from tilewise.ir.kernel import Buffer, vector

VERSION = "#version 300 es\n"
_LETTERS = {BOOL: "b", I32: "i", U32: "u", F32: ""}
_COMPARISONS = {"lt": "lessThan", "le": "lessThanEqual", "eq": "equal"}
_RESERVED = """attribute const uniform varying layout centroid flat smooth break continue do for
    while switch case default if else in out inout float int uint void bool true false invariant
    discard return lowp mediump highp precision struct coherent volatile restrict readonly writeonly
    resource atomic_uint noperspective patch sample subroutine common partition active asm class
    union enum typedef template this goto inline noinline public static extern external interface
    long short double half fixed unsigned superp input output filter sizeof cast namespace using
    buffer shared precise packed row_major defined main params zero
    radians degrees abs sign round fract mod modf min max clamp mix step smoothstep isnan isinf
    inversesqrt length distance dot cross normalize faceforward reflect refract transpose
    determinant inverse equal any all not texture fwidth fma frexp ldexp""".split()
_VERTEX = """#ifdef VERTEX

// One triangle that covers the target.
void main() {
  gl_Position = vec4(gl_VertexID == 1 ? 3.0 : -1.0, gl_VertexID == 2 ? 3.0 : -1.0, 0.0, 1.0);
}

#else

precision highp float;
precision highp int;"""


@dataclass(frozen=True, eq=False, repr=False)
class WrappedTable(Buffer):
    """A table that fills a texture, row after row, as there are no buffers to read."""

    row_length: int = 0
    """A power of two."""


def _place_in_rows(length: int) -> Helper:
    def place(index: Term) -> Term:
        return Term(vector((index & length - 1).expr, (index >> length.bit_length() - 1).expr))

    return Helper(f"placeInRowsOf{length}", place, ["index"])


def _letter(dtype: DType) -> str:
    """What the names of vectors and samplers of `dtype` begin with."""
    return _LETTERS.get(HELD_AS.get(dtype, dtype), "u")


class GlslPrinter(GraphicsPrinter):
    language = "glsl"
    functions = {"rint": "roundEven"}  # noqa: RUF012
    builtins = {}  # noqa: RUF012
    reserved = frozenset(
        {*_RESERVED, *MATHS}
        | {f"{letter}vec{n}" for letter in ("", *"biudfh") for n in "234"}
        | {f"{d}mat{n}{m}" for d in ("", "d") for n in "234" for m in ("", "x2", "x3", "x4")}
    )
    barrier = device_barrier = ""
    on_vectors = ON_VECTORS - {"popcount"}
    with_scalars = GraphicsPrinter.with_scalars | set("shl shr and or xor min max".split())

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return f"{_letter(dtype)}vec{lanes}" if lanes > 1 else super().type(dtype)

    def declaration(self, variable: Expr, mutable: bool) -> str:
        return super().declaration(variable, True)  # `const` is for what the compiler can evaluate

    # Declarations

    def source(self) -> str:
        self.prefix = ""  # each pass is a program of its own
        return super().source() + "\n#endif" * (1 + (len(self.kernels) > 1)) + "\n"

    def preamble(self) -> str:
        return _VERTEX

    def declarations(self) -> None:
        if self.members:
            self.line("layout(std140) uniform Parameters {")
            for each in self.members:
                self.line(f"  {self.type(each.dtype)} {self.member_names[each]};")
            self.line("} params;")
        for table in self.embedded_tables():
            kind = self.type(table.dtype)
            array = f"{kind} {self.name(table)}[{table.length}]"
            self.line(f"\nconst {array} = {kind}[](\n{self.listed(table)});")
        if len(self.kernels) > 1:
            self.line("\n#ifndef PASS\n#define PASS 1\n#endif")

    def heading(self) -> None:
        if len(self.kernels) > 1:
            number = [each.name for each in self.kernels].index(self.kernel.name) + 1
            self.line(f"#{'elif' if number > 1 else 'if'} PASS == {number}\n")
        drawn = attachments(self.kernel)
        read = [each for each in self.kernel.arrays if each not in drawn]
        slots = {}
        for unit, each in enumerate(read):
            slots[each] = Slot("texture unit", unit, self.name(each))
            letter = "u" if each.dtype is BOOL else _letter(each.dtype)
            is_layered = isinstance(each, Texture) and each.layered
            self.line(f"uniform highp {letter}sampler2D{'Array' * is_layered} {self.name(each)};")
        for number, each in enumerate(drawn):
            slots[each] = Slot("render target", number, self.name(each))
            kind = self.type(each.dtype, 4)
            self.line(f"layout(location = {number}) out {kind} {self.name(each)};")
        self.slots[self.entry] = tuple(slots[each] for each in self.kernel.arrays)
        self.line("\nvoid main() {")
        self.depth = 1
        self.declare_thread_memory()

    def footer(self) -> None:
        pass

    # Memory

    def builtin(self, name: str, axis: int) -> str:
        return super().builtin(name, axis).replace("pixel", "gl_FragCoord")

    def texel(self, texture: Texture, index: Expr, *written: Expr) -> str:
        name, (plane, layer) = self.name(texture), split_position(index)
        if not index.dtype.is_float:
            return self.call("texelFetch", name, index, "0")
        centre = f"({self.atom(plane)} + 0.5) / vec2(textureSize({name}, 0))"
        return self.call(
            "textureLod", name, self.call("vec3", centre, layer) if layer else centre, "0.0"
        )

    def write_texel(self, texture: Texture, index: Expr, value: Expr) -> None:
        self.line(f"{self.name(texture)} = {self.text(value)};")

    def element(self, buffer: Buffer, index: Expr, dtype: DType, lanes: int) -> str:
        if isinstance(buffer, Texture):
            return self.texel(buffer, index)
        index = index if index.op == "indices" else build.cast(index, I32)
        if not isinstance(buffer, WrappedTable):
            return self.subscripted(buffer, index)
        place = self.call_helper(_place_in_rows(buffer.row_length), [index])
        value = self.call("texelFetch", self.name(buffer), place, "0") + ".x"
        return f"({value} != 0u)" if dtype is BOOL else value + "y" * (dtype.size == 8)

    # Expressions

    def reinterpret(self, value: Expr, dtype: DType) -> str:
        if F32 not in (value.dtype, dtype):  # a conversion keeps an integer's bits
            return self.call(self.type(dtype, value.lanes), value)
        source, target = self.type(value.dtype), self.type(dtype)
        return self.call(f"{source}BitsTo{target.capitalize()}", value)

    def from_half(self, value: Expr) -> str:
        return f"{self.call('unpackHalf2x16', value)}.x"

    def formula(self, expr: Expr) -> TermFunction | None:
        if found := super().formula(expr):
            return found
        if expr.op == "quot" and min(each.bounds[0] for each in expr.args) < 0:
            return bits.signed_quotient  # the language's own may round either way
        return bits.popcount if expr.op == "popcount" else None

    def takes_vectors(self, expr: Expr, scalar: Expr) -> bool:
        if expr.op == "select" and expr.dtype is F32:
            return True
        is_logic = expr.op in ("and", "or", "xor", "lt", "le") and expr.args[0].dtype is BOOL
        return not is_logic and super().takes_vectors(expr, scalar)

    def beside(self, operand: Expr, whole: Expr) -> Expr:
        is_first = whole.op in ("shl", "shr", "min", "max") and operand is whole.args[0]
        return build.spread(operand, whole.lanes) if is_first else super().beside(operand, whole)

    def vector_select(self, condition: Expr, if_true: Expr, if_false: Expr) -> str:
        return self.call("mix", if_false, if_true, condition)

    def special(self, expr: Expr) -> str | None:
        if expr is ZERO:
            self.generated["zero"] = _ZERO_DECLARATION
            return "zero"
        if expr.lanes > 1 and expr.dtype is BOOL:
            if expr.op in _COMPARISONS:
                return self.call(_COMPARISONS[expr.op], *expr.args)
            if expr.op == "not":
                return self.call("not", *expr.args)
            if expr.op == "ne" and not expr.args[0].dtype.is_float:
                return self.call("notEqual", *expr.args)
        return super().special(expr)


_ZERO_DECLARATION = "uniform uint zero;  // left at 0; it keeps the compiler from regrouping sums"
