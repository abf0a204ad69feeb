"""What a WGSL export needs of its device, beyond WebGPU's defaults."""

from collections.abc import Iterator

from tilewise.targets.limits import BASELINE, STORAGE_TEXTURES
from tilewise.tools.export.result import Export, Launch

_SAMPLED_TEXTURES = 16


def _usage(exported: Export, launch: Launch) -> dict[str, tuple[int, int]]:
    """For each limit, what `launch` takes and what every device allows."""
    bound = [exported.buffer(name) for name, _ in launch.bindings]
    textures = [each for each in bound if each.format]
    stored = sum(each.name in launch.writes for each in textures)
    return {
        "maxStorageBuffersPerShaderStage": (len(bound) - len(textures), BASELINE.bindings),
        "maxSampledTexturesPerShaderStage": (len(textures) - stored, _SAMPLED_TEXTURES),
        "maxStorageTexturesPerShaderStage": (stored, STORAGE_TEXTURES),
    }


def notes(exported: Export) -> Iterator[str]:
    wanted: dict[str, int] = {}
    for launch in exported.kernels:
        for limit, (taken, allowed) in _usage(exported, launch).items():
            if taken > wanted.get(limit, allowed):
                wanted[limit] = taken
    yield from (f"Ask the device for {limit}: {taken}." for limit, taken in wanted.items())
