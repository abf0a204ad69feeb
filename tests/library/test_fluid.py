"""`tw.Fluid` against physics and against the same scheme in NumPy, and `tilewise fluid`."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import tilewise as tw
from tests.support import hosts
from tilewise.cli import main
from tilewise.tools.reference import divergence, fluid_step


def stirred(shape, speed=3.0, **options):
    rng, fluid = np.random.default_rng(0), tw.Fluid(shape, **options)
    rough = ndimage.gaussian_filter(rng.normal(size=(*shape, 2)), (2, 2, 0), mode="wrap")
    fluid.velocity = (rough * speed / abs(rough).max()).astype(np.float32)
    fluid.dye = rng.random((*shape, 3), np.float32)
    return fluid


def fields(fluid):
    return np.asarray(fluid.velocity), np.asarray(fluid.dye)


def close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_step_between_walls(device):
    fluid = stirred((37, 70), device=device)
    expected = fluid_step(*fields(fluid), 1.5, False)
    fluid.step(1.5)
    close(fields(fluid), expected)
    assert isinstance(fluid.dye, np.ndarray if str(device) == "cpu" else tw.Array)


@pytest.mark.parametrize("place", ["cpu", "simulator"])
@pytest.mark.parametrize("periodic", [False, True])
def test_a_step_with_viscosity_and_a_force(periodic, place):
    for shape in ((1, 1), (21, 45)):
        fluid = stirred(shape, viscosity=0.7, iterations=9, periodic=periodic, device=place)
        force = np.random.default_rng(1).normal(size=(*shape, 2))
        expected = fluid_step(*fields(fluid), 12.0, periodic, 0.7, force, 9)
        fluid.step(12.0, force)
        close(fields(fluid), expected)


@pytest.mark.parametrize("periodic", [False, True])
def test_projection_lowers_the_divergence(periodic):
    left = []
    for iterations in (5, 40, 400):
        fluid = stirred((32, 48), iterations=iterations, periodic=periodic)
        before = divergence(fluid.velocity, periodic).std()
        fluid.step(0.0)
        left.append(divergence(fluid.velocity, periodic).std() / before)
    assert 1 > left[0] > left[1] > left[2] and left[1] < 1 / 3


@pytest.mark.parametrize(("speed", "viscosity"), [(1e-3, 0.2), (0.2, 0.2), (0.5, 0.0)])
def test_a_taylor_green_vortex_decays_at_the_analytic_rate(speed, viscosity):
    size, dt, steps = 64, 0.5, 100
    wave = 2 * np.pi / size
    y, x = np.indices((size, size)) * wave
    vortex = speed * np.stack([-np.cos(x) * np.sin(y), np.sin(x) * np.cos(y)], -1)
    fluid = tw.Fluid((size, size), viscosity, 200, periodic=True)
    fluid.velocity = vortex
    for _ in range(steps):
        fluid.step(dt)
    left = (fluid.velocity * vortex).sum() / (vortex * vortex).sum()
    apparent = -np.log(left) / (2 * wave**2 * dt * steps)
    # The scheme's own viscosity is at most half the speed.
    assert 0.995 * viscosity <= apparent <= viscosity + speed / 2
    assert abs(fluid.velocity - left * vortex).max() < 0.06 * speed


def test_a_uniform_flow_carries_dye_round_a_periodic_domain():
    fluid = stirred((12, 20), periodic=True, fade=0.25)
    dye, fluid.velocity = fluid.dye, np.broadcast_to([1, -2], (12, 20, 2))
    fluid.step(8)
    close([fluid.dye], [np.roll(dye, (8, -16), (0, 1)) * np.exp(-2)])


@pytest.mark.parametrize("periodic", [False, True])
def test_ten_thousand_large_steps_stay_finite_in_constant_memory(periodic):
    fluid = stirred((32, 48), speed=50.0, periodic=periodic)
    for step in range(10_000):
        if step == 9_500:
            tracemalloc.start()
        if step % 100 == 0:
            fluid.splat((step % 32, step % 48), 6, velocity=(30, -40))
        fluid.step(100.0)
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert abs(fluid.velocity).max() < 200 and 0 <= fluid.dye.min() <= fluid.dye.max() < 1.001
    assert held < 20 * fluid.dye.nbytes


def test_splats():
    fluid = tw.Fluid((20, 30), periodic=True)
    fluid.splat((0, 5), 4, velocity=(1, -2), dye=0.5)
    close(
        [fluid.velocity[0, 5], fluid.dye[[0, 2, -2, 4], 5, 1]],
        [(1, -2), [0.5, 0.28125, 0.28125, 0]],
    )
    walled = tw.Fluid((20, 30))
    walled.dye = np.ones((20, 30), np.uint8)
    walled.splat((0, 5), 4, dye=2)
    walled.step(1)
    close([walled.dye[[0, -2], 5], walled.velocity], [[3, 1], 0])


def test_fields_are_copied_in_and_never_changed():
    fluid, dye = stirred((12, 20)), np.ones((12, 20, 5), np.float32)
    fluid.dye, before = dye, fluid.velocity
    dye[:], kept = 7, before.copy()
    fluid.step(1)
    close([fluid.dye, before], [np.ones((12, 20, 5)), kept])


MISTAKES = [
    lambda fluid: tw.Fluid((0, 4)),
    lambda fluid: tw.Fluid((4, 4, 4)),
    lambda fluid: tw.Fluid((4.5, 4)),
    lambda fluid: tw.Fluid((4, 4), viscosity=-1),
    lambda fluid: tw.Fluid((4, 4), iterations=0),
    lambda fluid: tw.Fluid((4, 4), device="abacus"),
    lambda fluid: fluid.step(np.nan),
    lambda fluid: fluid.step(-1),
    lambda fluid: fluid.step("1"),
    lambda fluid: fluid.step(1, force=(0, 1, 2)),
    lambda fluid: fluid.splat((1, 1), 0, dye=1),
    lambda fluid: fluid.splat((1, np.inf), 2, dye=1),
    lambda fluid: fluid.splat((1, (1, 2)), 2, dye=1),
    lambda fluid: fluid.splat((1, 1), 2, velocity=(1, 1), dye=(1, 1)),
    lambda fluid: setattr(fluid, "velocity", np.zeros((12, 20))),
    lambda fluid: setattr(fluid, "dye", np.zeros((20, 12, 3))),
    lambda fluid: setattr(fluid, "dye", [[1, 2], [3]]),
    lambda fluid: setattr(fluid, "dye", np.zeros((12, 20), complex)),
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_leaves_the_fluid_intact(mistake):
    fluid = stirred((12, 20))
    with pytest.raises(tw.Error):
        mistake(fluid)
    close(fields(fluid), fields(stirred((12, 20))))


@pytest.mark.parametrize("language", ["metal", "wgsl"])
def test_the_exported_step_replays_at_another_size(language):
    exported = tw.export(tw.Fluid((8, 8), 0.5, 7).step, 1.0, target=language)
    velocity, dye = fields(stirred((21, 45)))
    run = {"metal": hosts.run_metal, "wgsl": hosts.run_wgsl}[language]
    inputs = {"velocity": velocity, "dye": dye}
    arrays = run(exported, inputs, height=21, width=45, dt=2.0, viscosity=0.25)
    results = [arrays[each.name] for each in exported.buffers if each.role == "output"]
    close(results, fluid_step(velocity, dye, 2.0, False, 0.25, sweeps=7))


def test_the_tools_take_a_step():
    fluid = stirred((37, 70))
    before = fields(fluid)
    assert "Launch 3" in str(tw.explain(fluid.step, 1.5))
    close(fields(fluid), before)
    report = tw.check(fluid.step, 1.5)
    assert report.ok and report.launches <= 5
    close(fields(fluid), fluid_step(*before, 1.5, False))


def run_command(target, *words):
    small = "--width 49 --height 32 --seconds 0.2 --fps 30".split()
    with pytest.raises(SystemExit) as caught:
        main(["fluid", str(target), *small, *words])
    return caught.value.code


@pytest.mark.parametrize("name", ["ink.gif", "ink.WEBP", "ink.png", "ink.mp4", "ink.webm"])
def test_the_command_writes_an_animation(name, tmp_path, capsys):
    assert run_command(tmp_path / name) == 0
    if name[4:] in ("mp4", "webm"):
        with pytest.importorskip("av").open(tmp_path / name) as video:
            decoded = [*video.decode(video=0)]
        frames, length = [f.to_ndarray(format="rgb24") for f in decoded], decoded[-1].time + 1 / 30
    else:
        frames, length = [], 0
        with Image.open(tmp_path / name) as image:
            for number in range(image.n_frames):
                image.seek(number)
                frames.append(np.array(image.convert("RGB")))
                length += image.info["duration"] / 1000
    assert np.shape(frames) == (6, 32, 49, 3) and length == pytest.approx(0.2, abs=0.002)
    assert frames[0].std() > 20 and abs(frames[0] - frames[-1].astype(int)).mean() > 3
    assert [each.name for each in tmp_path.iterdir()] == [name]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("ink.jpg", "", "must end in"),
        ("ink.gif", "--fps 60", "50 frames a second"),
        ("ink.png", "--seconds 1e6", "write a video"),
        ("ink.png", "--seconds nan", "--seconds"),
        ("ink.png", "--viscosity inf", "viscosity"),
    ],
)
def test_the_command_refuses_in_one_line(name, words, message, tmp_path, capsys):
    (tmp_path / name).write_text("precious")
    assert run_command(tmp_path / name, "--overwrite", *words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and (tmp_path / name).read_text() == "precious"


def test_an_interruption_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "ink.gif").write_text("precious")
    monkeypatch.setattr(tw.Fluid, "step", interrupt)
    assert run_command(tmp_path / "ink.gif") != 0
    assert [each.read_text() for each in tmp_path.iterdir()] == ["precious"]
