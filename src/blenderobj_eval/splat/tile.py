"""Composite one Gaussian onto a tile of 4×4 pixels, with one SIMD lane per pixel.

numba does not vectorize a loop of 16 iterations, so this step emits LLVM vector instructions.
LLVM lowers them to the processor's instruction set: AVX-512, AVX2 or NEON.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .gaussians import MIN_ALPHA

TILE_SIDE_PX = 4
LANE_COUNT = TILE_SIDE_PX * TILE_SIDE_PX
MIN_TRANSMITTANCE = 1e-4  # a pixel is saturated when its transmittance would fall to this value

_FLOAT_VECTOR_TYPE = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INDEX_VECTOR_TYPE = ir.VectorType(ir.IntType(32), LANE_COUNT)
_MAX_EXPONENT = 6.0  # exp(−6) is below MIN_ALPHA


class _FloatVector:
    """An LLVM vector of `LANE_COUNT` floats, whose operators emit IR. Scalars are broadcast."""

    value: Any

    def __init__(self, builder: Any, value: Any) -> None:
        if isinstance(value, _FloatVector):
            value = value.value
        elif isinstance(value, float | list):
            value = ir.Constant(
                _FLOAT_VECTOR_TYPE, value if isinstance(value, list) else [value] * LANE_COUNT
            )
        elif value.type != _FLOAT_VECTOR_TYPE:
            first_lane_vector = builder.insert_element(
                ir.Constant(_FLOAT_VECTOR_TYPE, None), value, ir.IntType(32)(0)
            )
            value = builder.shuffle_vector(
                first_lane_vector,
                first_lane_vector,
                ir.Constant(_INDEX_VECTOR_TYPE, [0] * LANE_COUNT),
            )
        self.builder, self.value = builder, value

    def _to_ir_value(self, operand: Any) -> Any:
        """Return `operand` as an IR vector. A scalar is broadcast to every lane."""
        return _FloatVector(self.builder, operand).value

    def _emit_binary_operation(self, operation: Any, operand: Any) -> "_FloatVector":
        """Emit the binary IR instruction `operation` on this vector and `operand`."""
        return _FloatVector(
            self.builder, operation(self.value, self._to_ir_value(operand), flags=["contract"])
        )

    def __add__(self, other: Any) -> "_FloatVector":
        return self._emit_binary_operation(self.builder.fadd, other)

    def __sub__(self, other: Any) -> "_FloatVector":
        return self._emit_binary_operation(self.builder.fsub, other)

    def __mul__(self, other: Any) -> "_FloatVector":
        return self._emit_binary_operation(self.builder.fmul, other)

    def compare_lanes(self, operator: str, operand: Any) -> Any:
        """Return the boolean vector of this vector compared with `operand` by `operator`."""
        return self.builder.fcmp_ordered(operator, self.value, self._to_ir_value(operand))

    def select_lanes(self, mask: Any, false_value: Any) -> "_FloatVector":
        """Return this vector in the lanes where `mask` is true, and `false_value` in the others."""
        return _FloatVector(
            self.builder, self.builder.select(mask, self.value, self._to_ir_value(false_value))
        )

    def clamp_max(self, max_value: Any) -> "_FloatVector":
        """Return the lane-wise minimum of this vector and `max_value`."""
        return self.select_lanes(self.compare_lanes("<", max_value), max_value)


def _approximate_negative_exp(exponent: _FloatVector) -> _FloatVector:
    """Return exp(−`exponent`), with an error of at most 2e-6 on [0, 6].

    A Taylor polynomial approximates exp(−`exponent` / 8). The polynomial is evaluated by Horner's
    method, and its value is squared three times.
    """
    expansion_point = _MAX_EXPONENT / 2
    scaled_offset = (exponent.clamp_max(_MAX_EXPONENT) - expansion_point) * -0.125
    coefficients = [math.exp(-expansion_point / 8) / math.factorial(n) for n in range(7)]
    approximation = scaled_offset * coefficients.pop() + coefficients.pop()
    while coefficients:
        approximation = approximation * scaled_offset + coefficients.pop()
    for _ in range(3):
        approximation = approximation * approximation
    return approximation


def _emit_blend_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Emit the LLVM IR of `blend_tile` into `builder`, as a numba code generation callback.

    `arguments` holds the IR values of the parameters of `blend_tile`, from `framebuffer` to `blue`.
    `signature` holds their numba types, and `context` is numba's target context.
    """
    framebuffer = context.make_array(signature.args[0])(context, builder, arguments[0])
    dx, dy, a, b, c, opacity, max_alpha, *color_channels = (
        _FloatVector(builder, value) for value in arguments[2:]
    )
    tile_pointer = builder.bitcast(
        builder.gep(framebuffer.data, [arguments[1]]), _FLOAT_VECTOR_TYPE.as_pointer()
    )
    plane_pointers = [builder.gep(tile_pointer, [ir.IntType(32)(i)]) for i in range(4)]
    *color_sums, transmittance = (
        _FloatVector(builder, builder.load(plane_pointer, align=4))
        for plane_pointer in plane_pointers
    )

    dx = dx + [float(lane % TILE_SIDE_PX) for lane in range(LANE_COUNT)]
    dy = dy + [float(lane // TILE_SIDE_PX) for lane in range(LANE_COUNT)]
    exponent = (a * dx + b * dy) * dx + c * dy * dy
    alpha = (opacity * _approximate_negative_exp(exponent)).clamp_max(max_alpha)
    is_covered = builder.and_(
        exponent.compare_lanes(">=", 0.0), alpha.compare_lanes(">=", MIN_ALPHA)
    )
    weight = alpha * transmittance
    next_transmittance = transmittance - weight
    # A saturated pixel's transmittance is stored negated, so `is_unsaturated` stays false.
    is_unsaturated = next_transmittance.compare_lanes(">", MIN_TRANSMITTANCE)
    weight = weight.select_lanes(builder.and_(is_covered, is_unsaturated), 0.0)
    transmittance = next_transmittance.select_lanes(
        is_unsaturated, transmittance.clamp_max(transmittance * -1.0)
    ).select_lanes(is_covered, transmittance)
    updated_planes = [
        *(
            color_sum + weight * color_channel
            for color_sum, color_channel in zip(color_sums, color_channels, strict=True)
        ),
        transmittance,
    ]
    for plane_pointer, updated_plane in zip(plane_pointers, updated_planes, strict=True):
        builder.store(updated_plane.value, plane_pointer, align=4)


@intrinsic
def blend_tile(
    _: Any, framebuffer: Any, tile_offset: Any, dx: Any, dy: Any, a: Any, b: Any, c: Any,
    opacity: Any, max_alpha: Any, red: Any, green: Any, blue: Any,
) -> Any:  # fmt: skip
    """Composite one Gaussian onto the tile at `framebuffer[tile_offset:]`.

    A tile has four planes of 16 floats: red, green, blue and transmittance. (`dx`, `dy`) is the
    offset in pixels of the tile's top-left pixel from the Gaussian's center. A pixel at the offset
    (x, y) has the alpha min(`max_alpha`, `opacity` × exp(−`a` x² − `b` x y − `c` y²)).
    """
    return types.void(framebuffer, types.intp, *[types.float32] * 10), _emit_blend_ir
