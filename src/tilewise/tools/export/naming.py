"""What an export calls its kernels and its results."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tilewise.ir.graph import Image
from tilewise.ir.kernel import Buffer
from tilewise.language.tracing import Traced
from tilewise.plan.steps import KernelLaunch


def result_names(traced: Traced, replaced: Mapping[Image, Image]) -> dict[Image, str]:
    """A sole result is `result`. Several have the user's names, as far as they have any."""
    names, inputs = {}, {*traced.sources.values()}
    for number, output in enumerate(traced.graph.outputs):
        given = traced.output_names[number : number + 1] if traced.several else ()
        name = replaced[output].name if output in replaced else next(iter(given), None)
        names[output] = f"next_{name}" if name in inputs else name or f"result{number or ''}"
    return names


def kernel_names(
    prefix: str, function: str, steps: Sequence[KernelLaunch], name_of: Callable[[Image], str]
) -> dict[KernelLaunch, str]:
    """Names each of several kernels after its operation, or else the first array it writes."""
    names, counts = {}, Counter[str]()
    for step in steps:
        bound = zip(step.dispatch.parameters, step.sources, strict=False)
        written = (
            name_of(source).removeprefix("current_")
            for parameter, source in bound
            if isinstance(parameter, Buffer) and parameter.writable and isinstance(source, Image)
        )
        own = step.name.removeprefix(f"{function}_")
        own = next(written, "pass") if own == function else own
        counts[own] += 1
        names[step] = f"{prefix}_{own}" + f"_{counts[own]}" * (counts[own] > 1)
    return names if len(steps) > 1 else dict.fromkeys(steps, prefix)
