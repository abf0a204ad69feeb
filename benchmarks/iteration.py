"""`tw.iterate` and `tw.Fluid` beside Numba and `torch.compile`.

python benchmarks/iteration.py [cpu] [gpu]
"""

import functools

import common
import numpy as np

import tilewise as tw

SWEEPS = 40
SHAPES = ((2048, 2048), (1081, 1923), (256, 256))


@tw.stencil(mode="nearest")
def jacobi(p, rhs):
    return (p[0, -1] + p[0, 1] + p[-1, 0] + p[1, 0] - rhs[0, 0]) * 0.25


def numba_jacobi():
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def sweep(p, rhs, out):
        height, width = p.shape
        quarter = np.float32(0.25)
        for y in numba.prange(height):
            up, row, down = p[max(y - 1, 0)], p[y], p[min(y + 1, height - 1)]
            source, new = rhs[y], out[y]
            for x in range(1, width - 1):
                new[x] = (row[x - 1] + row[x + 1] + up[x] + down[x] - source[x]) * quarter
            for x, inner in ((0, 1), (-1, -2)):
                new[x] = (row[x] + row[inner] + up[x] + down[x] - source[x]) * quarter

    def solve(p, rhs):
        arrays = np.empty_like(p), np.empty_like(p)
        for turn in range(SWEEPS):
            sweep(p, rhs, arrays[turn % 2])
            p = arrays[turn % 2]
        return p

    return solve


def stirred(shape, device):
    """A smooth flow of up to a few cells a step, as in a simulation that is under way."""
    fluid = tw.Fluid(shape, iterations=SWEEPS, device=device)
    fluid.velocity = tw.gaussian(common.image((*shape, 2), "f4"), 8)
    velocity = np.asarray(fluid.velocity)
    fluid.velocity = (velocity - velocity.mean()) * (2 / velocity.std())
    fluid.dye = common.image((*shape, 3), "f4")
    return fluid


def _behind_walls(field, sign):
    """A CHW tensor, with `sign` times its edges all round."""
    import torch

    padded = torch.nn.functional.pad(field, (1, 1, 1, 1), "replicate")
    if sign == 1:
        return padded
    rows, columns = (torch.arange(size, device=field.device) for size in padded.shape[1:])
    down, across = (torch.where((i == 0) | (i == len(i) - 1), sign, 1) for i in (rows, columns))
    return padded * down[:, None] * across


def _slopes(field):
    return (field[:, 2:, 1:-1] - field[:, :-2, 1:-1]) / 2, (
        field[:, 1:-1, 2:] - field[:, 1:-1, :-2]
    ) / 2


def torch_jacobi(p, rhs):
    for _ in range(SWEEPS):
        p = _behind_walls(p, 1)
        p = (p[:, 1:-1, :-2] + p[:, 1:-1, 2:] + p[:, :-2, 1:-1] + p[:, 2:, 1:-1] - rhs) * 0.25
    return p


def torch_step(velocity, dye, dt):
    """`tw.Fluid.step` on CHW tensors."""
    import torch

    _, height, width = velocity.shape
    y = torch.arange(height, device=dye.device)[:, None] - dt * velocity[0]
    x = torch.arange(width, device=dye.device) - dt * velocity[1]
    places = [
        (at.clamp(-0.5, n - 0.5) + 1) * (2 / (n + 1)) - 1 for at, n in ((x, width), (y, height))
    ]
    sample = functools.partial(
        torch.nn.functional.grid_sample, grid=torch.stack(places, -1)[None], align_corners=True
    )
    velocity, dye = (sample(_behind_walls(*each)[None])[0] for each in ((velocity, -1), (dye, 1)))
    down, across = _slopes(_behind_walls(velocity, -1))
    divergence = down[:1] + across[1:]
    pressure = torch_jacobi(torch.zeros_like(divergence), divergence)
    return velocity - torch.cat(_slopes(_behind_walls(pressure, 1))), dye


def planes_of(fluid, device):
    import torch

    fields = (np.moveaxis(np.asarray(each), -1, 0).copy() for each in (fluid.velocity, fluid.dye))
    return [torch.tensor(each, device=device) for each in fields]


def check_same_solver(step, device):
    fluid = stirred((96, 160), device)
    theirs = step(*planes_of(fluid, device), 1.0)
    fluid.step(1.0)
    for ours, other in zip(planes_of(fluid, device), theirs, strict=True):
        assert (ours - other).abs().max() < 1e-3 * other.abs().max()


def cpu():
    from cpu import milliseconds

    common.heading("CPU", "tilewise, ms", "peer, ms", "ratio")
    solve = numba_jacobi()
    check_same_solver(torch_step, "cpu")

    def compare(name, ours, who, theirs):
        mine, peer = milliseconds(ours, theirs, rounds=3, repeats=2)
        common.row(name, f"{mine:.2f}", f"{peer:.2f} {who}", f"{peer / mine:.1f}x")

    for shape in SHAPES:
        arrays = common.image(shape, "f4"), common.image(shape, "f4")[::-1].copy()
        ours, theirs = (
            functools.partial(tw.iterate, jacobi, SWEEPS, *arrays),
            functools.partial(solve, *arrays),
        )
        np.testing.assert_allclose(ours(), theirs(), atol=1e-5 * abs(ours()).max())
        compare(f"{SWEEPS} Jacobi sweeps, {shape[1]}x{shape[0]}", ours, "Numba", theirs)
    for shape in ((512, 512), (361, 641)):
        fluid = stirred(shape, "cpu")
        theirs = functools.partial(torch_step, *planes_of(fluid, "cpu"), 1.0)
        compare(
            f"a fluid step, {shape[1]}x{shape[0]}",
            functools.partial(fluid.step, 1.0),
            "PyTorch",
            theirs,
        )


def gpu():
    import torch
    from gpu import inputs, microseconds

    common.heading(tw.devices()[1].model, "tilewise, µs", "`torch.compile`, µs", "ratio")
    solve, step = (torch.compile(each, dynamic=False) for each in (torch_jacobi, torch_step))
    check_same_solver(step, "cuda")

    def compare(name, ours, our_inputs, theirs, their_inputs):
        mine, peer = microseconds(ours, our_inputs), microseconds(theirs, their_inputs, calls=6)
        common.row(name, f"{mine:.0f}", f"{peer:.0f}", f"{peer / mine:.1f}x")

    for shape in SHAPES:
        size, images = f"{shape[1]}x{shape[0]}", inputs(shape, "f4")
        pairs = [*zip(images, images[::-1], strict=True)]
        tensors = [[torch.from_dlpack(each)[None] for each in pair] for pair in pairs]
        compare(
            f"{SWEEPS} Jacobi sweeps, {size}",
            lambda pair: tw.iterate(jacobi, SWEEPS, *pair),
            pairs,
            lambda pair: solve(*pair),
            tensors,
        )
        fluid = stirred(shape, "cuda")
        fields = [planes_of(fluid, "cuda")]
        compare(
            f"a fluid step, {size}", lambda f: f.step(1.0), [fluid], lambda f: step(*f, 1.0), fields
        )


if __name__ == "__main__":
    for section in common.chosen(["cpu", "gpu"][: 1 + any("cuda" in str(d) for d in tw.devices())]):
        globals()[section]()
