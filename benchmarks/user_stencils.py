"""Ten stencils as users might write them. `m` is the compiler's maths: tilewise's or a peer's.

Each pipeline is given `m.stage(body, *images)`, which applies a stencil to whole images.
"""

import math

NEIGHBOURS = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]


def square(radius):
    return [(dy, dx) for dy in range(-radius, radius + 1) for dx in range(-radius, radius + 1)]


def mean_of(m, img, radius):
    span = range(-radius, radius + 1)
    down = m.stage(lambda a: sum(a[dy, 0] for dy in span), img)
    return m.stage(lambda a: sum(a[0, dx] for dx in span) / len(span) ** 2, down)


def guided_filter(m, img):
    mean = mean_of(m, img, 4)
    energy = mean_of(m, m.stage(lambda a: a[0, 0] * a[0, 0], img), 4)
    slope = m.stage(lambda a, e: 1 - 0.01 / (e[0, 0] - a[0, 0] * a[0, 0] + 0.01), mean, energy)
    offset = m.stage(lambda a, s: a[0, 0] * (1 - s[0, 0]), mean, slope)
    smooth = mean_of(m, slope, 4), mean_of(m, offset, 4)
    return m.stage(lambda a, s, o: s[0, 0] * a[0, 0] + o[0, 0], img, *smooth)


def game_of_life(m, img):
    def rule(a):
        around = sum(a[offset] & 1 for offset in NEIGHBOURS)
        return m.to((around == 3) | ((around == 2) & (a[0, 0] & 1 == 1)), "uint8")

    return m.stage(rule, img)


def bayer_green(m, img):
    """Malvar, He and Cutler's estimate of green."""

    def green(a):
        y, x = m.position()
        near = a[-1, 0] + a[1, 0] + a[0, -1] + a[0, 1]
        far = a[-2, 0] + a[2, 0] + a[0, -2] + a[0, 2]
        return m.where((y + x) % 2 == 1, a[0, 0], (4 * a[0, 0] + 2 * near - far) / 8)

    return m.stage(green, img)


def census_transform(m, img):
    def bits(a):
        others = [offset for offset in square(2) if any(offset)]
        return sum(m.to(a[offset] < a[0, 0], "int32") << n for n, offset in enumerate(others))

    return m.stage(bits, img)


def non_local_means(m, img):
    def denoised(a):
        total = weights = 0.0
        for dy, dx in square(2):
            unlike = sum((a[y, x] - a[dy + y, dx + x]) ** 2 for y, x in square(1))
            weight = m.exp(unlike * -2.0)
            total, weights = total + weight * a[dy, dx], weights + weight
        return total / weights

    return m.stage(denoised, img)


def kuwahara(m, img):
    def calmest(mean, energy):
        best, least = mean[0, 0], math.inf
        for corner in ((-1, -1), (-1, 1), (1, -1), (1, 1)):
            spread = energy[corner] - mean[corner] * mean[corner]
            best, least = m.where(spread < least, mean[corner], best), m.minimum(spread, least)
        return best

    squares = m.stage(lambda a: a[0, 0] * a[0, 0], img)
    return m.stage(calmest, mean_of(m, img, 1), mean_of(m, squares, 1))


def anisotropic_diffusion(m, img):
    def step(a):
        flows = [a[offset] - a[0, 0] for offset in ((-1, 0), (1, 0), (0, -1), (0, 1))]
        return a[0, 0] + 0.2 * sum(flow * m.exp(flow * flow * -25.0) for flow in flows)

    return m.stage(step, img)


def tone_curve(m, img):
    def curve(a):
        linear = m.where(a[0, 0] < 0.04045, a[0, 0] / 12.92, ((a[0, 0] + 0.055) / 1.055) ** 2.4)
        return m.tanh(linear * 2.0) ** (1 / 2.2)

    return m.stage(curve, img)


def gradient_direction(m, img):
    return m.stage(lambda a: m.atan2(a[1, 0] - a[-1, 0], a[0, 1] - a[0, -1]), img)


def ripple(m, img):
    def moved(a):
        y, x = m.position()
        down, across = m.sin(x * 0.05) * 6.0 + 8.0, m.cos(y * 0.04) * 6.0 + 8.0
        return a.at(y + m.to(down, "int32") - 8, x + m.to(across, "int32") - 8)

    return m.stage(moved, img)


PIPELINES = {
    guided_filter: "f4",
    game_of_life: "u1",
    bayer_green: "f4",
    census_transform: "u1",
    non_local_means: "f4",
    kuwahara: "f4",
    anisotropic_diffusion: "f4",
    tone_curve: "f4",
    gradient_direction: "f4",
    ripple: "f4",
}
"""With the type of the image that each takes."""
