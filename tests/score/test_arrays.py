"""Compare the conversion of every layout and dtype with a NumPy reference formula."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from blenderobj_eval.errors import DataError
from blenderobj_eval.score.arrays import convert_to_video


@pytest.fixture(scope="module", params=["numpy", "cpu", "cuda"])
def convert_to_backend(request):
    """A function that converts a NumPy array to the array type of one backend."""
    if request.param == "numpy":
        return np.asarray
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return lambda array: torch.from_numpy(array).to(request.param)


@given(
    gray_levels=arrays(np.int16, (2, 4, 5, 3), elements=st.integers(-40, 550)).map(
        lambda doubled_gray_levels: doubled_gray_levels / 2
    ),
    dtype=st.sampled_from(["f2", "f4", "f8"]),
    axis_order=st.sampled_from([(0, 1, 2, 3), (0, 3, 1, 2), (3, 0, 1, 2)]),
    value_range=st.sampled_from([(0, 1), (-1, 1), (0, 255)]),
)
def test_floats_are_quantized_identically_on_every_backend(
    convert_to_backend, gray_levels, dtype, axis_order, value_range
):
    black_value, white_value = value_range
    float_frames = (black_value + gray_levels / 255 * (white_value - black_value)).astype(dtype)
    expected_frames = np.rint(
        ((float_frames.astype("f4") - black_value) * (255 / (white_value - black_value))).clip(
            0, 255
        )
    )
    expected_frames = expected_frames.astype(np.uint8)
    for frames in (float_frames, expected_frames):
        model_output = frames.transpose(axis_order).copy()
        converted_frames = convert_to_video(convert_to_backend(model_output), value_range)
        np.testing.assert_array_equal(converted_frames, expected_frames, strict=True)
        np.testing.assert_array_equal(model_output, frames.transpose(axis_order))
        assert converted_frames.flags.c_contiguous and not np.shares_memory(
            converted_frames, model_output
        )


@pytest.mark.parametrize(
    ("last_row_value", "value_range", "expected_message"),
    [
        (np.nan, (0, 1), "NaN or infinity"),
        (-np.inf, (0, 1), "NaN or infinity"),
        (-1, (0, 1), r"has values from -1 to 0.5, which do not match value_range=\(0, 1\)"),
        (0, (1, 0), r"value_range=\(1, 0\) is invalid"),
        (0, None, "has dtype float32; convert it to uint8"),
    ],
)
def test_convert_to_video_rejects_invalid_float_values(
    convert_to_backend, last_row_value, value_range, expected_message
):
    frames = np.full((2, 4, 5, 3), 0.5, np.float32)
    frames[-1, -1] = last_row_value
    with pytest.raises(DataError, match=expected_message):
        convert_to_video(convert_to_backend(frames), value_range)


@pytest.mark.parametrize("shape", [(0, 4, 5, 3), (2, 4, 5, 4), (4, 5, 3), (1, 2, 4, 5, 3)])
def test_convert_to_video_rejects_invalid_shapes(convert_to_backend, shape):
    with pytest.raises(DataError, match=r"is float32 \(.*\(frames, height, width, 3\)"):
        convert_to_video(convert_to_backend(np.zeros(shape, np.float32)), (0, 1))
