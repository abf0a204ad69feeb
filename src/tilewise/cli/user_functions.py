"""The commands that take a user's function: `run`, `explain`, `tune` and `export`."""

import ast
import runpy
import sys
import traceback
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

import tilewise as tw
from tilewise.cli import options
from tilewise.cli.options import on_files
from tilewise.cli.terminal import check_overwrite
from tilewise.files import errors_about, replacing
from tilewise.media import alpha
from tilewise.media.effects import is_supported
from tilewise.media.effects.filtering import ImageEffect
from tilewise.media.video import best_device

FunctionArgument = Annotated[
    str, typer.Argument(metavar="FILE.py:NAME", help="Or a library function, such as gaussian.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="An argument that is no image; repeatable."),
]
ArrayOption = Annotated[
    list[str] | None,
    typer.Option(
        "--array",
        metavar="FILE|SHAPE:TYPE",
        help="Each array argument in turn: an image file, or noise such as 1080x1920x3:uint8.  "
        "[default: 2160x3840:float32]",
    ),
]
FixedDeviceOption = Annotated[
    str | None, typer.Option(help="One of `tilewise devices`.  [default: a GPU if there is one]")
]
_TARGETS = {
    ".metal": "metal", ".cu": "cuda", ".wgsl": "wgsl", ".glsl": "glsl", ".frag": "glsl",
    ".hlsl": "hlsl",
}  # fmt: skip


def load_function(reference: str) -> Any:
    """Loads the function that `FILE.py:NAME` names, or a library function by its name.

    The file runs as a module would, and can import its neighbours.
    """
    if isinstance(getattr(tw, reference, None), tw.Function):
        return getattr(tw, reference)
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise tw.ArgumentError(f"expected FILE.py:NAME, such as filters.py:glow, not {reference!r}")
    path = Path(file).absolute()
    with errors_about(file):
        path.open("rb").close()
        # A file called wave.py must neither hide the standard module nor be taken for it.
        sys.path.append(str(path.parent))
        try:
            defined = runpy.run_path(str(path), run_name=path.name.replace(".", "_"))
        except (Exception, SystemExit) as error:  # a script's own exit would pass for success
            raise tw.ArgumentError(_describe(error, path)) from error
        if name not in defined:
            functions = [each for each, value in defined.items() if isinstance(value, tw.Function)]
            raise tw.ArgumentError(
                f"it defines no {name}" + (f"; it has {', '.join(functions)}" if functions else "")
            )
        if not callable(defined[name]) and not isinstance(defined[name], tw.KernelFunction):
            raise tw.ArgumentTypeError(f"{name} is not a function")
    return defined[name]


def _describe(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return (f"line {lines[-1]}: " if lines else "") + f"{type(error).__name__}: {error}"


def parse_arrays(arrays: list[str] | None, is_read: bool = True) -> list[Any]:
    """Makes arrays from files, or from words like `1080x1920x3:uint8`; unread, they are views."""
    return [_array(each, is_read) for each in arrays or ["2160x3840"]]


def _array(described: str, is_read: bool) -> Any:
    if Path(described).suffix:
        return tw.imread(described)
    shape, _, name = described.partition(":")
    try:
        dtype, extents = np.dtype(name or "float32"), tuple(map(int, shape.split("x")))
        if not is_read:
            return np.broadcast_to(np.zeros((), dtype), extents)
        noise = np.random.default_rng(0).integers(0, 256, extents, np.uint8)
        return (noise / np.float32(255) if dtype.kind == "f" else noise).astype(dtype)
    except (TypeError, ValueError, SyntaxError, MemoryError):
        raise tw.ArgumentError(
            f"--array takes a file, or a shape and type like 1080x1920x3:uint8, not {described!r}"
        ) from None


def parse_keywords(settings: Iterable[str] | None, **stated: Any) -> dict[str, Any]:
    """Merges the options that were stated with what `--set` adds to them."""
    return {name: value for name, value in stated.items() if value} | parse_settings(settings)


def parse_settings(settings: Iterable[str] | None) -> dict[str, Any]:
    """Keyword arguments from `name=value` words. A value is a Python literal, or else text.

    >>> parse_settings(["level=20.5", "taps=[1, 2, 1]", "mode=wrap"])
    {'level': 20.5, 'taps': [1, 2, 1], 'mode': 'wrap'}
    """
    parsed = {}
    for setting in settings or ():
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or not name.isidentifier():
            raise tw.ArgumentError(f"--set takes name=value, such as level=20, not {setting!r}")
        parsed[name] = _value(text)
    return parsed


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):  # as text, "false" would be true
        return text.lower() == "true"
    for parse in (ast.literal_eval, float):  # `float` also knows inf and nan
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text


@on_files
def run(
    function: FunctionArgument,
    settings: SetOption = None,
    keep_alpha: Annotated[
        bool | None,
        typer.Option(
            "--keep-alpha/--filter-alpha",
            help="Pass only the colours, or alpha too.  [default: alpha too if the function "
            "leaves a flat picture as it is]",
            show_default=False,
        ),
    ] = None,
) -> ImageEffect:
    """Apply your own function to an image, a folder or a video.

    For example: tilewise run effects.py:glow photo.jpg glowing.jpg --set level=200
    """
    arguments, loaded = parse_settings(settings), load_function(function)
    if not isinstance(loaded, tw.Function):
        raise tw.ArgumentTypeError(f"{function} needs @tw.stencil or @tw.fuse above it")
    if "device" in arguments:
        raise tw.ArgumentError("choose the device with --device, not with --set")
    before = []  # such as `lookup`'s table
    for name in loaded.definition.signature.parameters:
        if name in arguments:
            before.append(arguments.pop(name))
        elif loaded.definition.role(name) == "table":
            raise tw.ArgumentError(f"{function} needs its table, as in --set {name}=[0,1,4]")
        else:
            break
    loaded.bind([*before, None], arguments)  # a wrong name is said once, not for each file
    treatments = {None: None, True: alpha.kept, False: partial(alpha.filtered, saturates=False)}
    layout = arguments.pop("layout", None) or loaded.defaults.get("layout")
    apply = partial(loaded, *before, **arguments)
    return ImageEffect(apply, treatments[keep_alpha], saturates=False, layout=layout)


def _parse_call(
    reference: str,
    arrays: list[str] | None,
    settings: list[str] | None,
    device: str | None,
    **stated: Any,
) -> tuple[list[Any], dict[str, Any]]:
    loaded = load_function(reference)
    named = parse_keywords(settings, device=device or best_device(), **stated)
    args, named = _in_turn(loaded, parse_arrays(arrays), named)
    return [loaded, *args], named


def _in_turn(
    function: Any, arrays: list[Any], named: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments that give `arrays` to the parameters not `named`."""
    definition = getattr(function, "definition", None)
    args, arrays, named = [], [*arrays], dict(named)
    for name, parameter in definition.signature.parameters.items() if definition else ():
        if not arrays or parameter.kind is parameter.VAR_POSITIONAL:
            break
        value = named.pop(name) if name in named else arrays.pop(0)
        if definition and definition.role(name) == "state":
            value = np.zeros_like(value, order="C")
        if parameter.kind is parameter.KEYWORD_ONLY:
            named[name] = value
        else:
            args.append(value)
    return [*args, *arrays], named


def explain(
    function: FunctionArgument,
    arrays: ArrayOption = None,
    settings: SetOption = None,
    device: FixedDeviceOption = None,
    mode: options.ModeOption = None,
    layout: options.LayoutOption = None,
) -> None:
    """Show how a function runs, how long it takes, and what limits it."""
    args, named = _parse_call(function, arrays, settings, device, mode=mode, layout=layout)
    print(tw.explain(*args, **named))


def tune(
    function: FunctionArgument,
    arrays: ArrayOption = None,
    settings: SetOption = None,
    device: FixedDeviceOption = None,
    mode: options.ModeOption = None,
    layout: options.LayoutOption = None,
    seconds: Annotated[float, typer.Option(help="How long to search.")] = 10,
) -> None:
    """Find a function's quickest schedule. It is printed, and kept for later calls."""
    args, named = _parse_call(function, arrays, settings, device, mode=mode, layout=layout)
    print(tw.tune(*args, **{"seconds": seconds, **named}))


def _counts(described: str) -> Any:
    try:
        counts = tuple(map(int, described.split("x")))
    except ValueError:
        raise tw.ArgumentError(f"expected counts such as 256 or 16x16, not {described!r}") from None
    return counts if counts[1:] else counts[0]


def export(
    function: FunctionArgument,
    out: Annotated[
        str | None, typer.Argument(metavar="OUT", help="A file; by default it is printed.")
    ] = None,
    package: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER",
            help="Save a Swift package there; for other targets, the source and JSON launches.",
        ),
    ] = None,
    target: Annotated[
        Literal["metal", "cuda", "wgsl", "glsl", "hlsl"] | None,
        typer.Option(help="By default, what OUT's extension says, or metal."),
    ] = None,
    arrays: ArrayOption = None,
    settings: SetOption = None,
    textures: Annotated[bool, typer.Option(help="Take textures in place of buffers.")] = False,
    stage: Annotated[
        Literal["compute", "fragment"] | None,
        typer.Option(help="fragment is a pixel shader on textures, as all GLSL is."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The prefix of every kernel, type and class.")
    ] = None,
    family: Annotated[
        Literal["apple4", "apple5", "apple6", "apple7", "apple8", "apple9"] | None,
        typer.Option(
            help="The least Apple GPU.  [default: apple4 (A11); apple7 for an explicit kernel]"
        ),
    ] = None,
    sampler: Annotated[bool, typer.Option(help="Let `sample` use a texture's sampler.")] = False,
    row_strides: Annotated[bool, typer.Option(help="Let each buffer's rows be padded.")] = False,
    schedule: Annotated[
        Literal["direct", "staged"] | None, typer.Option(help="staged shows the tile and its halo.")
    ] = None,
    mode: options.ModeOption = None,
    layout: options.LayoutOption = None,
    threads: Annotated[
        str, typer.Option(help="For an explicit kernel: a threadgroup's shape, such as 16x16.")
    ] = "16x16",
    overwrite: options.OverwriteOption = False,
) -> None:
    """Write a function or kernel as Metal, CUDA, WGSL, GLSL or HLSL source."""
    if out and package is not None:
        raise tw.ArgumentError("give OUT for one file, or --package for a folder, but not both")
    suffix = Path(out or "").suffix.lower()
    if out and (suffix == ".py" or is_supported(Path(out))):
        with errors_about(out):
            raise tw.ArgumentError(f"OUT takes source text; end its name in {', '.join(_TARGETS)}")
    if out:
        check_overwrite([Path(out)], overwrite)
    loaded = load_function(function)
    named = parse_keywords(settings, schedule=schedule, mode=mode, layout=layout)
    if isinstance(loaded, tw.KernelFunction):
        shape = _counts(threads)
        loaded = loaded[(1,) * len(shape) if isinstance(shape, tuple) else 1, shape]
    form: dict[str, Any] = {
        "target": target or _TARGETS.get(suffix, "metal"),
        "textures": textures,
        "stage": stage,
        "name": name,
        "family": family,
        "sampler": sampler,
        "row_strides": row_strides,
    }
    args, named = _in_turn(loaded, parse_arrays(arrays, is_read=False), named)
    if clash := min(named.keys() & form.keys(), default=None):
        flag = clash.replace("_", "-")
        raise tw.ArgumentError(f"{clash} is an option of the export: write --{flag}")
    exported = tw.export(loaded, *args, **form, **named)
    if package is not None:
        from tilewise.tools.export.saving import changed_files

        check_overwrite(changed_files(exported, Path(package)), overwrite)
        exported.save(package, overwrite=True)
    elif out is None:
        print(exported, end="")
    else:
        with errors_about(out), replacing(Path(out)) as file:
            file.write(str(exported).encode())
