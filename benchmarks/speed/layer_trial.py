"""A layer case's data, each implementation's step, and the expected float64 results."""

import dataclasses
import math
from functools import partial

import torch
from torch import Tensor, nn

import talu_cuda

from . import implementations
from .cases import DTYPES, PER_SAMPLE_NORMS, Case, make_empty_input, make_random_input
from .layers import LayerState, build_layer
from .timing import Sample, Step

# Allows for the rounding of unfused baselines and for TF32. A wrong formula errs by 0.1 or more.
TOLERANCES = {"fp64": 1e-6, "fp32": 3e-3, "fp16": 2e-2, "bf16": 5e-2}
MAX_INPUT_POOL_SIZE = 32
_STAGE_PARAMETERS = {
    "conv": ("weight", "bias"),
    "linear": ("weight", "bias"),
    "bias": ("bias",),
    **dict.fromkeys(("norm", *PER_SAMPLE_NORMS), ("norm_weight", "norm_bias")),
}


class LayerTrial:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.tolerance = TOLERANCES[case.dtype]
        self._generator = torch.Generator(device).manual_seed(0)
        self._input_pool = [self._make_sample() for _ in range(self._get_input_pool_size())]

        channels = case.shape[1]
        weight_shapes = {"conv": (channels, channels, 3, 3), "linear": (channels, channels)}
        weight_shape = weight_shapes.get(case.stages[0], (1,))
        bound = math.sqrt(3 / math.prod(weight_shape[1:]))
        self._values = {
            "weight": self._draw_uniform(-bound, bound, *weight_shape),
            "bias": self._draw_uniform(-0.5, 0.5, channels),
            "norm_weight": self._draw_uniform(0.5, 1.5, channels),
            "norm_bias": self._draw_uniform(-0.5, 0.5, channels),
            "alpha": self._draw_uniform(0.6, 0.8, channels if case.alpha == "per-channel" else 1),
            "running_mean": self._draw_uniform(-0.5, 0.5, channels),
            "running_var": self._draw_uniform(0.5, 1.5, channels),
        }

    def make_step(self, name: str) -> Step:
        return self._make_step(name, self._input_pool, DTYPES[self.case.dtype])

    def compute_expected(self) -> tuple[Tensor, ...]:
        """What `Step.run_once` should return, from the one-liner in float64."""
        inputs, grad_output = self._input_pool[0]
        assert grad_output is not None
        inputs = tuple(x.detach().double().requires_grad_(x.requires_grad) for x in inputs)
        with torch.backends.cudnn.flags(enabled=False):  # Skips a search for float64 algorithms.
            if {"conv", "linear", "norm", "frozen", "pool", *PER_SAMPLE_NORMS} & set(
                self.case.stages
            ):
                grad_output.mul_(self._find_smooth_outputs(inputs))
            input_pool = [Sample(inputs, grad_output.double())]
            return self._make_step("one-liner", input_pool, torch.float64).run_once()

    def get_noise_floor(self, expected: Tensor) -> float:
        """The magnitude below which a result is mostly cancellation: n terms sum to sqrt(n)."""
        return 0.25 * math.sqrt(self.case.element_count / expected.numel())

    @torch.no_grad()
    def _find_smooth_outputs(self, inputs: tuple[Tensor, ...]) -> Tensor:
        """False where rounding could change the gradient's branch: a pooling tie, or TaLU's 0."""
        stages = tuple(stage for stage in self.case.stages if stage != "pool")
        state = self._make_state("one-liner", torch.float64)
        output = build_layer("one-liner", self.case.replace_stages(stages), state)(*inputs)
        if "pool" not in self.case.stages:
            return output.abs() > self.tolerance
        windows = output.unfold(2, 2, 2).unfold(3, 2, 2).flatten(-2)
        maxima = windows.amax(-1)
        thresholds = maxima - self.tolerance * (1 + maxima.abs())
        is_unique = (windows > thresholds.unsqueeze(-1)).sum(-1) == 1
        return is_unique & (maxima.abs() > self.tolerance)

    def _make_step(self, name: str, input_pool: list[Sample], dtype: torch.dtype) -> Step:
        case, base_name = self.case, implementations.get_base_name(name)
        if base_name == "copy":  # TaLU's memory traffic without its arithmetic or autograd.
            input_pool = [Sample((x.detach(),), grad_output) for (x,), grad_output in input_pool]
            return Step(input_pool, torch.clone, lambda _, s: [s.inputs[0] + s.grad_output])  # type: ignore[operator]
        state = self._make_state(base_name, dtype)
        if base_name == "one pass":
            input_pool = [Sample((x.detach(), grad_output)) for (x,), grad_output in input_pool]  # type: ignore[arg-type]
            return Step(input_pool, partial(talu_cuda.forward_backward, alpha=state.alpha.detach()))

        layer = implementations.compile_if_prefixed(name, build_layer(base_name, case, state))
        forward = (lambda x: layer(x.clone())) if case.inplace else layer
        if case.mode == "no-grad":
            return Step(input_pool, forward)
        keys = [key for stage in case.stages for key in _STAGE_PARAMETERS.get(stage, ())]
        if implementations.computes_talu(name) or base_name.startswith("prelu"):
            keys.append("alpha")
        parameters = [getattr(state, key) for key in keys]

        def backward(output: Tensor, sample: Sample) -> tuple[Tensor, ...]:
            return torch.autograd.grad(output, (*sample.inputs, *parameters), sample.grad_output)

        return Step(input_pool, forward, backward)

    def _make_state(self, base_name: str, dtype: torch.dtype) -> LayerState:
        """New parameters in the dtypes and shapes with which the implementation needs no cast."""
        case, uses_talu_cuda = self.case, implementations.uses_talu_cuda(base_name)
        opmath_dtype = torch.promote_types(dtype, torch.float32)
        dtypes = {
            "weight": dtype,
            "bias": opmath_dtype if uses_talu_cuda and case.op == "bias" else dtype,
            "alpha": opmath_dtype if uses_talu_cuda else dtype,
        }
        if base_name == "one-liner" and "frozen" in case.stages:
            dtypes["alpha"] = opmath_dtype
        if case.op in PER_SAMPLE_NORMS:  # CUDA's GroupNorm rejects parameters of another dtype.
            dtypes |= {"norm_weight": dtype, "norm_bias": dtype}
        values = {k: x.to(dtypes.get(k, opmath_dtype), copy=True) for k, x in self._values.items()}

        per_channel_shape = (-1, *[1] * (len(case.shape) - 2))
        if base_name == "one-liner":
            values["alpha"] = values["alpha"].view(per_channel_shape)
        if case.op == "bias" and not uses_talu_cuda:
            values["bias"] = values["bias"].view(per_channel_shape)
        if "conv" in case.stages and case.layout == "channels-last":
            values["weight"] = values["weight"].contiguous(memory_format=torch.channels_last)
        buffers = {key: values.pop(key) for key in ("running_mean", "running_var")}
        return LayerState(**{key: nn.Parameter(x) for key, x in values.items()}, **buffers)  # type: ignore[arg-type]

    def _get_input_pool_size(self) -> int:
        if self.device.type == "cuda":
            pool_bytes = 8 * torch.cuda.get_device_properties(self.device).L2_cache_size
        else:
            pool_bytes = 4096  # Enough calls per iteration to amortize reading the timer.
        return min(math.ceil(pool_bytes / self.case.nbytes), MAX_INPUT_POOL_SIZE)

    def _make_sample(self) -> Sample:
        case = self.case
        batch_size, channels, *spatial = case.shape
        if "chunk" in case.stages:
            input_cases = [dataclasses.replace(case, shape=(batch_size, 2 * channels, *spatial))]
        else:
            input_cases = [case] * (2 if {"add", "mul"} & set(case.stages) else 1)
        inputs = tuple(
            make_random_input(input_case, self._generator).requires_grad_(case.mode != "no-grad")
            for input_case in input_cases
        )
        if "pool" in case.stages:
            spatial = [size // 2 for size in spatial]
        output_case = dataclasses.replace(case, shape=(batch_size, channels, *spatial))
        # FrozenBatchNorm2d's float32 buffers promote its output.
        dtype = torch.float32 if "frozen" in case.stages and case.dtype != "fp64" else None
        grad_output = torch.empty_like(make_empty_input(output_case, self.device), dtype=dtype)
        return Sample(inputs, grad_output.normal_(generator=self._generator))

    def _draw_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        # Wider dtypes represent bf16 values exactly, so all implementations get the same numbers.
        values = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return values.uniform_(low, high, generator=self._generator)
