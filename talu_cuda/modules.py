"""The activation and the BatchNorm + TaLU blocks as modules."""

import math
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from ._ops.builtin_layers import (
    BATCH_NORM_RANKS,
    call_batch_norm,
    get_alpha_for_input,
    get_hooked_modules,
    is_alpha_on_channel_dim,
    make_batch_norm,
)
from ._ops.chain import Chain
from ._ops.checks import is_integer, is_number
from ._ops.dispatch import should_decompose
from ._ops.fallback import run_reference
from ._ops.runner import run_kernels
from ._torch_compat import get_children, get_override_reason, mark_as_fx_leaf
from .functional import talu

__all__ = ["BatchNormTaLU1d", "BatchNormTaLU2d", "BatchNormTaLU3d", "TaLU"]

_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Initializers select modules by "BatchNorm" in the class name, and then use these attributes.
_BATCH_NORM_ATTRIBUTES = frozenset(
    {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}
    | {"num_features", "eps", "momentum", "affine", "track_running_stats"}
)


def _is_integer_or_sparse(input: Any) -> bool:
    return isinstance(input, Tensor) and not (
        input.is_floating_point() and input.layout in (torch.strided, torch.jagged)
    )


class TaLU(nn.Module):
    """``x`` where ``x > 0``, else ``alpha * tanh(x)``.

    Args:
        num_parameters: 1 for a shared alpha, or the number of channels for one each.
        init: alpha's initial value. 0 gives ReLU.
        trainable: whether alpha is a parameter or a buffer. Its key is ``alpha`` either way.
        dim: the input's channel dimension, for a per-channel alpha.
        inplace: whether to overwrite the input.
    """

    alpha: Tensor
    _was_built_on_meta = False
    _replaces_relu = False  # `convert` sets it.

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 1.0,
        *,
        trainable: bool = True,
        dim: int = 1,
        inplace: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not is_integer(num_parameters):
            hint = ". Pass inplace by keyword" if isinstance(num_parameters, bool) else ""
            raise TypeError(f"num_parameters must be an integer, but got {num_parameters!r}{hint}")
        if num_parameters < 1:
            raise ValueError(f"num_parameters must be at least 1, but got {num_parameters}")
        if not is_number(init):
            raise TypeError(f"init must be a number, but got {init!r}")
        if not math.isfinite(init):
            raise ValueError(f"init must be finite, but got {init}")
        if not is_integer(dim):
            raise TypeError(f"dim must be an integer, but got {dim!r}")
        if dtype is not None and dtype not in _DTYPES:
            raise TypeError(f"dtype must be one of {_DTYPES}, but got {dtype!r}")
        super().__init__()
        self.num_parameters = int(num_parameters)
        self.init = float(init)
        self.trainable = trainable
        self.dim = int(dim)
        self.inplace = inplace
        alpha = torch.empty(self.num_parameters, device=device, dtype=dtype)
        self.alpha = nn.Parameter(alpha) if trainable else nn.Buffer(alpha)
        self.reset_parameters()
        self._was_built_on_meta = self.alpha.is_meta
        mark_as_fx_leaf(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        mark_as_fx_leaf(self)  # The pickles of 0.1.0 lack the mark.

    def reset_parameters(self) -> None:
        """Set alpha to ``init``."""
        with torch.no_grad():
            self.alpha.fill_(self.init)

    def forward(self, input: Tensor) -> Tensor:
        if self._replaces_relu and _is_integer_or_sparse(input):  # TaLU is undefined for these.
            return nn.functional.relu(input, self.inplace)
        return talu(input, get_alpha_for_input(self, input), self.inplace, self.dim)

    # transformers' `from_pretrained` builds on the meta device, allocates the keys that the
    # checkpoint lacks, and initializes only the classes that it knows. It sets this flag on each
    # tensor that it loaded, and afterwards on each module.

    @property
    def _is_hf_initialized(self) -> bool:
        return vars(self).get("_is_hf_initialized", False)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        vars(self)["_is_hf_initialized"] = value
        if self._was_built_on_meta and not getattr(self.alpha, "_is_hf_initialized", False):
            self.reset_parameters()
        self._was_built_on_meta = False

    def extra_repr(self) -> str:
        defaults = {"init": 1.0, "trainable": True, "dim": 1, "inplace": False}
        changed = [name for name, default in defaults.items() if getattr(self, name) != default]
        return ", ".join(f"{name}={getattr(self, name)}" for name in ["num_parameters", *changed])


class _BatchNormTaLU(nn.Module):
    """BatchNorm, an optional residual and TaLU as one op.

    The positional arguments, ``device``, ``dtype`` and ``bias`` are those of the child ``bn``, a
    real ``nn.BatchNormNd``. The other keywords are those of the child ``act``, a `TaLU`.
    ``weight``, ``bias``, the running statistics and the options are aliases of ``bn``'s.
    """

    _norm_type: ClassVar[type[nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        num_parameters: int = 1,
        init: float = 1.0,
        trainable: bool = True,
    ) -> None:
        if not is_integer(num_features):
            raise TypeError(f"num_features must be an integer, but got {num_features!r}")
        act = TaLU(num_parameters, init, trainable=trainable, device=device, dtype=dtype)
        if num_parameters not in (1, num_features):
            raise ValueError(
                f"num_parameters must be 1 or num_features ({num_features}), "
                f"but got {num_parameters}"
            )
        super().__init__()
        self.bn = self._norm_type(
            num_features, eps, momentum, affine, track_running_stats, device, dtype
        )
        if not bias:
            self.bn.register_parameter("bias", None)
        self.act = act

    def __getattr__(self, name: str) -> Any:
        if name in _BATCH_NORM_ATTRIBUTES:
            return getattr(self.bn, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _BATCH_NORM_ATTRIBUTES:
            setattr(self.bn, name, value)
        else:
            super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Reset the running statistics, the weight, the bias and alpha."""
        bn = self.bn
        if type(bn) in BATCH_NORM_RANKS and bn.affine and bn.bias is None:
            # A BatchNorm from before its `bias` argument would try to reset the missing bias.
            bn.reset_running_stats()
            nn.init.ones_(bn.weight)
        else:
            bn.reset_parameters()
        self.act.reset_parameters()

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        children = get_children(self)
        bn, act = children["bn"], children["act"]
        if is_dynamo_compiling() or (hooked_modules := get_hooked_modules()) is None:
            return _run_block(bn, act, input, residual)
        # If a hook that prevented fusion in forward has been removed, an empty one replaces it.
        with ExitStack() as hooks:
            for child in (bn, act):
                if get_override_reason(child):
                    hooked_modules.add(child)
                elif child in hooked_modules:
                    hooks.enter_context(child.register_forward_hook(lambda *_: None))
            return _run_block(bn, act, input, residual)


def is_fusable_pair(bn: Any, act: Any) -> bool:
    """Whether ``act(bn(x))`` runs a built-in BatchNorm and `TaLU`, and nothing else."""
    return (
        type(bn) in BATCH_NORM_RANKS
        and type(act) is TaLU
        and not (get_override_reason(bn) or get_override_reason(act))
        and is_alpha_on_channel_dim(act)
    )


def _run_block(bn: Any, act: Any, input: Tensor, residual: Tensor | None) -> Tensor:
    if (
        isinstance(input, Tensor)
        and (residual is None or isinstance(residual, Tensor))
        and is_fusable_pair(bn, act)
        and input.dim() in BATCH_NORM_RANKS[type(bn)]
    ):
        alpha = get_alpha_for_input(act, input, residual)
        chain = Chain(alpha, 1, None, make_batch_norm(bn), residual)
        if (output := run_kernels(input, chain)) is not None:
            return output
        if not should_decompose():  # A captured graph keeps the built-in op.
            return run_reference(input, chain)
    return act(_add_optional_residual(call_batch_norm(bn, input), residual))


def _add_optional_residual(input: Any, residual: Any) -> Any:
    if isinstance(residual, Proxy) and residual.node.op == "placeholder" and residual.node.args:
        # An argument with a default: only the traced graph's caller knows whether it is None.
        return residual.tracer.create_proxy(
            "call_function", _add_optional_residual, (input, residual), {}
        )
    return input if residual is None else input + residual


class BatchNormTaLU1d(_BatchNormTaLU):
    """``talu(nn.BatchNorm1d(...)(input) + residual)`` as one op, on ``[N, C]`` or ``[N, C, L]``."""

    _norm_type = nn.BatchNorm1d


class BatchNormTaLU2d(_BatchNormTaLU):
    """``talu(nn.BatchNorm2d(...)(input) + residual)`` as one op, on ``[N, C, H, W]``."""

    _norm_type = nn.BatchNorm2d


class BatchNormTaLU3d(_BatchNormTaLU):
    """``talu(nn.BatchNorm3d(...)(input) + residual)`` as one op, on ``[N, C, D, H, W]``."""

    _norm_type = nn.BatchNorm3d
