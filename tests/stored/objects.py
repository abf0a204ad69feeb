"""One object of each kind that users store. Run it under a release to write that release's file."""

import pickle
import sys

import numpy as np

import tilewise as tw

FRAMES = np.random.default_rng(0).integers(90, 130, (6, 4, 8, 3), np.uint8)
SCHEDULES = [
    "16 lanes, tile 8x4096, blocks 8x2 2x4, stride 4",
    "256 threads, tile 16x496, blocks 8x4 2x4, staged inputs",
    "backtrack: hops of 32 rows",
]


def make(cube_path):
    subtractor, fluid = tw.MOG2(), tw.Fluid((8, 8))
    for frame in FRAMES[:-1]:
        subtractor.apply(frame)
    fluid.splat((4, 4), 2, velocity=(0, 1), dye=(1, 0.5, 0))
    corners = (f"{1 - r} {g} {b / 2}" for b in (0, 1) for g in (0, 1) for r in (0, 1))
    with open(cube_path, "w") as file:
        print("LUT_3D_SIZE 2", *corners, sep="\n", file=file)
    return {
        "array": tw.asarray(FRAMES[0], device="cpu"),
        "state": tw.state(FRAMES[0], 2, np.int32),
        "schedule": tw.Schedule(*SCHEDULES, fused=False),
        "cube": tw.read_cube(cube_path),
        "subtractor": subtractor,
        "fluid": fluid,
    }


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(make(sys.argv[1])))
