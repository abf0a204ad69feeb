"""A mistake in a function gets an error that shows the line and says what to write."""

import runpy

import numpy as np
import pytest

import tilewise as tw


def whole_image(img):
    return img * 2  # here


def one_index(img):
    return img[0]  # here


def float_offset(img):
    return img[0.5, 0]  # here


def sliced(img):
    return img[-1:, :2]  # here


def writes(img):
    img[0, 0] = 1  # here


def half_set(img):
    if img[0, 0] > 0:
        value = 1
    return value  # here


def half_returns(img):
    if img[0, 0] > 0:  # here
        return 1


def returns_disagree(img):
    if img[0, 0] > 0:  # here
        return 1, 2
    else:  # noqa: RET505
        return 1


def grows(img):
    values = []
    if img[0, 0] > 0:  # here
        values.append(1)
    return len(values)


def raises(img):
    if img[0, 0] > 0:
        raise ValueError  # here
    return 0


def into_numpy(img):
    values = np.zeros(5000)
    values[0] = img[0, 0]  # here
    return values[0]


def into_a_set(img):
    return len({img[0, 0], img[0, 1]})  # here


def masked(img):
    window = np.array([img[0, 0], img[0, 1]])
    return window[window > 0].sum()  # here


def unknown_function_of_a_list(img):
    return np.unique([img[0, 0], img[0, 1]])[0]  # here


def changed_under_another_name(img):
    one, other = [1], [2]
    chosen = one if img[0, 0] > 0 else other
    chosen[0] = 3
    return one[0]  # here


def unknown_function(img):
    return np.fft.fft(img[0, 0])  # here


def _recurse(value):
    return _recurse(value - 1) if value > 0 else 0  # here


def recursion(img):
    return _recurse(img[0, 0])


def misspelt(img):
    return centre + 1  # noqa: F821  # here


def float_bits(img):
    return img[0, 0] & 1  # here


def no_channels(img):
    r, _, _ = img[0, 0]  # here
    return r


def compares_the_image(img):
    return 1 if img == 0 else 2  # here


def noisy(img):
    return img[0, 0] + np.random.normal()  # here


def catches(img):
    try:  # here
        return 1 / img[0, 0]
    except ZeroDivisionError:
        return 0


def masks_a_constant(img):
    return np.arange(3)[img[0, -1:2] > 0].sum()  # here


def unbounded_hash(img):
    return int(img[0, 0] > 0) * 3**30 * 3**30 % 1000  # here


def divides_integers_in_place(img):
    counts = np.array([int(img[0, 0]), 1])
    counts /= 2  # here
    return counts


def unknown_keyword(img):
    return np.sum(img[0, -1:2], initial=1)  # here


def from_a_shader(img):
    return tw.clamp(img[0, 0], 0, 1)  # here


def sets_a_shared_attribute(img):
    if img[0, 0] > 0:
        sets_a_shared_attribute.seen = 1  # here
    return 0


def unknown_method(img):
    return img[0, 0].is_integer()  # here


def endless(img):
    total = img[0, 0]
    while True:
        total = total * 2 + total * total + 1 / total + 3 - total / 7 + total * 5  # here


@pytest.mark.parametrize(
    ("body", "builtin", "advice"),
    [
        (whole_image, TypeError, "img[0, 0]"),
        (one_index, TypeError, "2 spatial axes"),
        (float_offset, TypeError, "img.sample"),
        (sliced, TypeError, "needs both ends"),
        (writes, TypeError, "return the new value"),
        (half_set, TypeError, "before the `if`"),
        (half_returns, TypeError, "end it with a `return`"),
        (returns_disagree, TypeError, "a tuple of 2 and a number"),
        (grows, TypeError, "fixed length"),
        (raises, TypeError, "math.nan"),
        (into_numpy, TypeError, "use a list"),
        (into_a_set, TypeError, "cannot depend on the pixel"),
        (masked, TypeError, "np.where"),
        (unknown_function_of_a_list, TypeError, "np.unique cannot be compiled"),
        (changed_under_another_name, TypeError, "choose a copy"),
        (unknown_function, TypeError, "cannot be compiled"),
        (recursion, ValueError, "`while` loop"),
        (misspelt, NameError, "'centre' is not defined"),
        (float_bits, TypeError, "int(value)"),
        (no_channels, TypeError, "no channels"),
        (compares_the_image, TypeError, "img[0, 0]"),
        (noisy, TypeError, "an array of noise"),
        (catches, TypeError, "test with `if`"),
        (masks_a_constant, TypeError, "np.where"),
        (unbounded_hash, TypeError, "no exact remainder"),
        (divides_integers_in_place, TypeError, "dtype=float"),
        (unknown_keyword, TypeError, "with initial="),
        (from_a_shader, AttributeError, "tw.clip"),
        (unknown_method, AttributeError, "use arithmetic"),
        (sets_a_shared_attribute, TypeError, "use a variable"),
        (endless, ValueError, "100,000 operations"),
    ],
)
def test_mistakes(body, builtin, advice):
    with pytest.raises(tw.Error) as caught:
        tw.stencil(body)(np.ones((4, 4), np.float32))
    assert isinstance(caught.value, builtin)
    message, place, line, caret = str(caught.value).splitlines()
    assert advice in message
    assert __file__ in place
    assert line.endswith("# here")
    assert "^" in caret


def test_branching_on_channels_suggests_any():
    with pytest.raises(tw.LanguageError, match=r"any\(...\)"):
        tw.stencil(lambda img: 1 if img[0, 0] > 0 else 0)(np.ones((4, 4, 3)))


def test_a_whole_image_product_is_refused_rather_than_misread():
    with pytest.raises(tw.LanguageError, match="channels only"):
        tw.fuse(lambda img: img - np.prod(img))(np.ones((4, 4)))


def test_a_list_of_images_is_averaged_whole_without_an_axis():
    assert tw.fuse(lambda img: np.mean([img, img * 2]))(np.ones((4, 4))).tolist() == 1.5


def test_a_captured_list_gathers_nothing_and_is_left_as_it_was():
    counts = [0, 0]

    @tw.stencil
    def histogram(img):
        counts[img[0] > 0] += 1
        return 0

    with pytest.raises(tw.LanguageError, match="in counts, which lies outside"):
        histogram(np.ones(4))
    assert counts == [0, 0]


def test_an_assertion_may_look_at_numbers_but_not_at_pixels(tmp_path):
    file = tmp_path / "checked.py"  # as pytest rewrites the assertions in its own files
    file.write_text("def positive(a, b):\n    assert b > 0, 'too low'\n    return a\n")
    positive, img = runpy.run_path(str(file))["positive"], np.ones(2)
    scale = tw.stencil(lambda img, gain: positive(img[0], gain))
    assert scale(img, 1).tolist() == [1, 1]
    with pytest.raises(AssertionError, match="too low"):
        scale(img, -1)
    with pytest.raises(tw.LanguageError, match=r"math\.nan"):
        tw.stencil(lambda img: positive(1, img[0]))(img)


def test_a_function_can_check_its_numbers():
    @tw.stencil
    def scale(img, gain):
        if gain < 0:
            raise ValueError("negative gain")
        return img[0] * gain

    assert scale([1.0], 2.0) == 2
    with pytest.raises(ValueError, match="negative gain"):
        scale([1.0], -2.0)


def test_a_parameter_may_not_be_named_like_a_keyword():
    with pytest.raises(tw.LanguageError, match="another name"):
        tw.stencil(lambda img, mode: img[0])


@pytest.mark.parametrize(
    ("shapes", "options", "builtin", "message"),
    [
        ([(4, 4)] * 2, {"mode": "edge"}, ValueError, "called 'nearest' here"),
        ([(4, 4)] * 2, {"cval": "0"}, TypeError, "cval must be a number"),
        ([(4, 4)] * 2, {"layout": "hw"}, ValueError, "capital letter"),
        ([(4, 4)] * 2, {"layout": "NHWC"}, ValueError, "does not fit"),
        ([(4, 4)] * 2, {"dtype": complex}, TypeError, "not a supported type"),
        ([(4, 4)] * 2, {"dtype": ("f4", "f4")}, ValueError, "1 output"),
        ([(4, 4)] * 2, {"schedule": "fast"}, ValueError, '"staged"'),
        ([(4, 4)] * 2, {"device": "tpu"}, ValueError, '"cuda"'),
        ([(4, 4)] * 2, {"device": "cuda:99"}, RuntimeError, "driver|no cuda:99|extra"),
        ([(4, 4)] * 2, {"out": np.zeros((4, 5))}, ValueError, r"shape \(4, 5\)"),
        ([(4, 4)] * 2, {"out": np.zeros((4, 4)), "dtype": "u1"}, ValueError, "holds float64"),
        ([(4, 4)] * 2, {"out": np.broadcast_to(0.0, (4, 4))}, ValueError, "read-only"),
        ([(4, 4)] * 2, {"out": [0]}, TypeError, "must be an array"),
        ([(4, 4)] * 2, {"sigma": 1}, TypeError, "unexpected keyword"),
        ([(4, 4), (4, 5)], {}, ValueError, r"\(4, 4\) and b has \(4, 5\)"),
        ([(3, 8, 8)] * 2, {}, ValueError, "CHW, NHW or DHW"),
        ([(4, 4, 3), (4, 4, 2)], {}, TypeError, "2 and 3 channels"),
    ],
)
def test_bad_calls(shapes, options, builtin, message):
    with pytest.raises(tw.Error, match=message) as caught:
        tw.fuse(lambda a, b: tw.laplace(a) + b)(*map(np.ones, shapes), **options)
    assert isinstance(caught.value, builtin)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.fuse(max), "does not tell its parameters"),
        (lambda: tw.progress(print, part=3).__enter__(), "two numbers from 0 to 1"),
        (lambda: tw.check(tw.laplace, np.eye(2), simd_width=np.ones(3)), "power of two"),
    ],
)
def test_odd_arguments(call, message):
    with pytest.raises(tw.Error, match=message):
        call()
