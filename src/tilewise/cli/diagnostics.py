"""`tilewise devices` and `tilewise selftest`."""

import contextlib
import platform
from importlib import metadata
from typing import Annotated, Any

import typer

import tilewise as tw

_PACKAGES = (
    "numpy",
    "llvmlite",
    "wgpu",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-nvrtc-cu12",
    "torch",
    "mlx",
)


def devices() -> None:
    """List the usable devices, by the names that --device takes."""
    found = tw.devices()
    width = max(len(str(device)) for device in found)
    for device in found:
        print(f"{device!s:{width}}  {device.model}")


def _versions() -> str:
    found = [f"tilewise {tw.__version__}", f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


def _faults(cases: list[Any], device: Any) -> list[str]:
    from tilewise.tools.selftest import disagreement

    faults = []
    for case in cases:
        try:
            fault = disagreement(case, device)
        except Exception as error:  # whatever it is, it belongs in the report
            fault = f"{type(error).__name__}: {error}"
        if fault:
            faults.append(f"{case.description}: {fault}")
    return faults


def selftest(
    device: Annotated[
        list[str] | None, typer.Option(help="Test only this one, which must exist. It may repeat.")
    ] = None,
) -> None:
    """Run every operation on every device, against NumPy. The output suits a bug report."""
    from tilewise.tools.selftest import CASES, devices_to_test

    devices = devices_to_test(device)
    print(f"{_versions()}\n{platform.platform()}\n")
    for name, each in devices.items():
        print(f"- {name}: {each.model}")
    width = max(map(len, CASES))
    print(f"\n| {'operation':{width}} | " + " | ".join(f"{name:6}" for name in devices) + " |")
    print(f"| {'-' * width} | " + " | ".join("-" * max(len(name), 6) for name in devices) + " |")
    report = []
    for operation, cases in CASES.items():
        print(f"| {operation:{width}} |", end="", flush=True)  # a crash then shows where
        for name, each in devices.items():
            applicable = [case for case in cases if case.applies_to(each)]
            faults = _faults(applicable, each)
            report += [f"- {operation} on {name}, {fault}" for fault in faults]
            verdict = "FAILED" if faults else "ok" if applicable else "n/a"
            print(f" {verdict:{max(len(name), 6)}} |", end="", flush=True)
        print()
    print("\n" + ("\n".join(report) or "Everything agrees."))
    if report:
        raise typer.Exit(1)
