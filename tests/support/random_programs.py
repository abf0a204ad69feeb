"""Seeded random functions of nested branches, loops and exits, whose arithmetic is exact."""

import linecache
import random

import numpy as np

_NAMES = ("a", "b", "c")
_DEEPEST = 3


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.counters = []

    def pick(self, *choices):
        return self.random.choice(choices)

    def number(self, depth=2):
        if depth == 0 or self.random.random() < 0.2:
            return self.pick(
                *_NAMES, *self.counters, str(self.random.randint(-9, 20)), "level",
                f"at({self.random.randint(-2, 2)})", f"items[{self.random.randint(-3, 2)}]",
            )  # fmt: skip
        x, y = self.number(depth - 1), self.number(depth - 1)
        return self.pick(
            f"({x} {self.pick('+', '-', '*', '&', '|', '^')} {y})",
            f"({x} {self.pick('//', '%')} {self.pick('3', '-5', '8', f'({y} or 7)')})",
            f"({x} {self.pick('<<', '>>')} ({y} & 3))",
            f"{self.pick('min', 'max', 'helper')}({x}, {y})",
            f"{self.pick('-', '~', 'abs')}({x})",
            f"({x} if {self.condition(depth - 1)} else {y})",
            f"({x} {self.pick('and', 'or')} {y})",
            f"int({self.condition(depth - 1)})",
            f"{self.pick('int', 'round')}({x} % 99 / 4 - 7)",
            f"at({x} % 5 - 2)",
            f"items[{x} % 6 - 3]",
            f"sum(at(k) + {x} for k in range({self.pick('3', '-2, 3, 2', f'{y} % 3')}))",
        )

    def condition(self, depth=1):
        x, y = self.number(depth), self.number(depth)
        compared = f"{x} {self.pick('<', '<=', '>', '>=')} {y}"
        return self.pick(
            compared, compared, f"{x} % 3 {self.pick('==', '!=')} 1", f"not {compared}",
            f"({compared} {self.pick('and', 'or')} {self.number(0)} % 2 == 0)",
            f"0 < {x} <= {y}", f"{x} % 5 in (1, 4)",
        )  # fmt: skip

    def block(self, depth, in_loop):
        count = self.random.randint(1, 3) if depth else 4
        lines = [line for _ in range(count) for line in self.statement(depth, in_loop)]
        return ["    " + line for line in lines]

    def leaving(self, in_loop):
        exits = ("break", "break", "continue") * in_loop
        return self.pick(f"return {self.number(1)} % 1009", *exits)

    def statement(self, depth, in_loop):
        nested = ("if", "if", "for", "for", "while") * (depth < _DEEPEST)
        name, other = self.random.sample(_NAMES, 2)
        match self.pick(
            "assign", "assign", "add", "swap", "item", "list", "note", "leave", *nested
        ):
            case "assign":
                return [f"{name} = {self.number()} % 1009 - 300"]
            case "add":
                return [f"{name} {self.pick('+=', '-=')} {self.pick('1', 'at(1) % 4', 'a % 3')}"]
            case "swap":
                return [f"{name}, {other} = {other}, {self.pick(name, 'items[0]', '5')}"]
            case "item":
                return [f"items[{self.pick('1', f'{name} % 3')}] = {self.number(1)} % 211"]
            case "list":
                turned = "[items[1], items[2], items[0]]"
                return [self.pick(
                    f"items = {turned}", f"items = {turned} if {self.condition()} else [a, 1, 2]",
                    f"grid[{name} % 2][{self.pick('0', f'{other} % 2')}] += items[1] % 5",
                    f"array[{self.pick('1', f'{name} % 2', ':')}] = {self.number(1)} % 97",
                    "array[::-1] += array % 3", "grid[0], grid[1] = grid[1], [array[0], 2]",
                )]  # fmt: skip
            case "note":
                return [f"note({self.number(1)})"]
            case "leave":
                return [f"if {self.condition()}:", "    " + self.leaving(in_loop)]
            case "if":
                lines = [f"if {self.condition()}:", *self.block(depth + 1, in_loop)]
                lines += ["    " + self.leaving(in_loop)] * (self.random.random() < 0.2)
                for opening in self.pick((), ("else:",), (f"elif {self.condition()}:", "else:")):
                    lines += [opening, *self.block(depth + 1, in_loop)]
                return lines
            case kind:
                return self.loop(kind, depth, in_loop)

    def loop(self, kind, depth, in_loop):
        counter = f"i{depth}"
        if kind == "for":
            long = ("40",) * (not self.counters)
            ends = ("2", "3", "4, -1, -2", "level", f"{self.number(1)} % 4", "a % 3, 4", *long)
            lines = [f"for {counter} in range({self.pick(*ends, 'b % 5, 0, -1')}):"]
        else:
            test = self.pick(f"{counter} < 3", f"{counter} < 4 and {self.condition()}", "True")
            lines = [f"{counter} = {self.pick('0', 'c % 3')}", f"while {test}:"]
            lines += [f"    {counter} += 1"]
            lines += [f"    if {counter} > 3:", "        break"] * (test == "True")
        self.counters.append(counter)
        lines += self.block(depth + 1, True)
        self.counters.pop()
        if self.random.random() < 0.25:
            lines += ["else:", *self.block(depth + 1, in_loop)]
        return lines


def program(seed):
    """`body(at, level, note)` and its source. `at(dx)` gives a byte, and `note` takes a number."""
    lines = [
        "def helper(x, y):",
        "    if x > y:",
        "        return x - y",
        "    return y % 17",
        "def body(at, level, note):",
        "    a, b, c, items = at(0), at(1) - 100, 3, [at(-1), 0, 7]",
        "    grid, array = [[0, 1], [2, 3]], np.zeros(2, int)",
        *_Writer(seed).block(0, False),
        "    a += grid[0][1] + 2 * grid[1][0] + 3 * grid[1][1] + int(array[0] - 2 * array[1])",
        "    return (a + 3 * b + 5 * c + items[0] + 7 * items[1] - items[2]) % 10007",
    ]
    source = "\n".join(lines) + "\n"
    return run(source, f"<program {seed}>", {"np": np})["body"], source


def run(source, filename, scope):
    """Runs it in `scope`, as if from a file, so that tilewise can read its functions."""
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), scope)
    return scope
