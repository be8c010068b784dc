"""The accuracy table, and the comparison of a result with it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)
DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)

OUTPUT_ULPS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 4, torch.float64: 8}
GRADIENT_RELATIVE = {torch.float32: 1e-5, torch.float64: 1e-13}
# Below these inputs the slope nears the end of the dtype's range, and only has to be tiny.
GRADIENT_FLOOR = {torch.float32: -40.0, torch.float64: -350.0}

_FLOAT64_EXPONENT_BITS = 0x7FF << 52


def get_opmath_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def get_sum_tolerance(dtype: torch.dtype) -> float:
    """The error allowed in a sum over an input of `dtype`, per unit of its terms' magnitudes."""
    return 1e-13 if dtype == torch.float64 else 2e-6


def ulp(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype` at each float64 value, denormals included."""
    info = torch.finfo(dtype)
    bits = value.abs().clamp(info.tiny, info.max).view(torch.int64)
    return (bits & _FLOAT64_EXPONENT_BITS).view(torch.float64) * info.eps


def get_gradient_tolerance(value: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in HALF_DTYPES:
        return ulp(value, dtype)
    return torch.maximum(GRADIENT_RELATIVE[dtype] * value.abs(), ulp(value, dtype))


@dataclass(frozen=True)
class Expected:
    """A result in float64, the error allowed in each element, and the dtype it must come in."""

    value: Tensor
    tolerance: Tensor
    dtype: torch.dtype

    @classmethod
    def stored_in(
        cls, target: Tensor, value: Tensor, tolerance: Tensor, input_dtype: torch.dtype
    ) -> "Expected":
        """A sum with `target`'s shape and dtype: a narrower dtype costs it one more rounding."""
        if target.dtype.itemsize < get_opmath_dtype(input_dtype).itemsize:
            tolerance = tolerance + ulp(value, target.dtype) / 2
        return cls(value.reshape(target.shape), tolerance.reshape(target.shape), target.dtype)

    def summed_to(self, shape: Sequence[int]) -> "Expected":
        return Expected(
            self.value.sum_to_size(shape), self.tolerance.sum_to_size(shape), self.dtype
        )

    def rounded_to(self, dtype: torch.dtype) -> "Expected":
        rounding = 0 if dtype == self.dtype else ulp(self.value, dtype) / 2
        return Expected(self.value, self.tolerance + rounding, dtype)

    def check(self, actual: Tensor, name: str = "result") -> None:
        __tracebackhide__ = True
        assert actual.dtype == self.dtype, f"{name} is {actual.dtype}, not {self.dtype}"
        assert actual.shape == self.value.shape, f"{name}: {actual.shape}, not {self.value.shape}"
        actual = actual.detach().double()
        tolerance = self.tolerance.nan_to_num(0.0, 0.0)
        error = (actual - self.value).abs()
        right = error <= tolerance
        if right.all():
            return
        farthest = (self.value + tolerance.copysign(self.value)).to(self.dtype)
        right |= actual.isinf() & (actual == farthest)
        right |= actual.isnan() & self.value.isnan()
        if right.all():
            return
        excess = (error / tolerance).nan_to_num(torch.inf).masked_fill(right, 0)
        worst = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape)))
        raise AssertionError(
            f"{name}: {int((~right).sum())} of {right.numel()} elements are out of bounds. The "
            f"worst, at {worst}, is {actual[worst].item()!r} for {self.value[worst].item()!r}: "
            f"{excess[worst].item():.3g} times the error allowed"
        )


def check_all(actual: dict[str, Tensor], expected: dict[str, Expected]) -> None:
    __tracebackhide__ = True
    assert actual.keys() == expected.keys()
    for name, result in actual.items():
        expected[name].check(result, name)


def assert_identical(first: object, second: object) -> None:
    __tracebackhide__ = True
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
