"""Build the `TaLU` for each target."""

import torch
from torch import Tensor, nn

from .._torch_compat import get_call_hooks
from ..modules import TaLU
from .alpha_options import infer_device_and_dtype, infer_requires_grad
from .channels import ChannelInference, Channels
from .matching import fit_alpha
from .model_index import ModelIndex
from .plan import Target

_MATCH = "match"
_SINGLE_ALPHA = Channels(1, 1)


class TaLUFactory:
    """Holds the arguments of `convert` that configure a TaLU. The constructor checks them."""

    def __init__(
        self,
        index: ModelIndex,
        init: float | str,
        trainable: bool | None,
        dtype: torch.dtype | None,
        per_channel: bool,
    ) -> None:
        if isinstance(init, str) and init != _MATCH:
            raise ValueError(f"convert: init must be a number or {_MATCH!r}, but got {init!r}")
        self._index, self._trainable, self._dtype = index, trainable, dtype
        self._is_matching = isinstance(init, str)
        self._init = 0.0 if isinstance(init, str) else init
        TaLU(init=self._init, device="meta", dtype=dtype)  # Raises even if nothing matches.
        self._inputs = ChannelInference(index).inputs if per_channel else None
        self._single_alphas: dict[str, list[str]] = {}  # The names, by reason.

    @torch.inference_mode(False)  # An inference tensor could never be trained.
    def make_talu(self, target: Target) -> TaLU:
        device, default_dtype = infer_device_and_dtype(self._index, target)
        channels = self._get_channels(target)
        fitted = self._fit_alpha(target) if self._is_matching and not target.is_relu else None
        act = TaLU(
            channels.width,
            self._init if fitted is None else fitted.mean().item(),
            trainable=self._trainable is not False,
            dim=channels.dim,
            inplace=target.inplace,
            device=device,
            dtype=self._dtype or default_dtype,
        )
        if fitted is not None and len(fitted) == channels.width > 1:
            act.alpha.detach().copy_(fitted)
        act._replaces_relu = target.is_relu
        if self._trainable is None:
            act.alpha.requires_grad_(infer_requires_grad(self._index, target))
        if target.replaced_module is None:
            return act.train(target.slots[0].parent.training)
        # Sharing the registries, not copying them, keeps the hooks' handles working.
        vars(act).update(get_call_hooks(target.replaced_module))
        return act.train(target.replaced_module.training)

    def describe_single_alphas(self) -> list[str]:
        """Return the lines of the warning about the sites that keep a single alpha."""
        return [
            f"These keep one alpha, since {reason}: {', '.join(names)}"
            for reason, names in self._single_alphas.items()
        ]

    def _get_channels(self, target: Target) -> Channels:
        if self._inputs is None:
            return _SINGLE_ALPHA
        if isinstance(target.activation, nn.PReLU) and target.activation.num_parameters > 1:
            return Channels(target.activation.num_parameters, 1)
        inputs = {value for slot in target.slots for value in self._inputs.get(slot, [None])}
        known = [value for value in inputs if value]
        if len(known) == len(inputs) == 1:
            return known[0]
        reason = "each serves several widths" if len(known) > 1 else "their width is unknown"
        self._single_alphas.setdefault(reason, []).append(self._get_name(target))
        return _SINGLE_ALPHA

    def _fit_alpha(self, target: Target) -> Tensor:
        try:
            return fit_alpha(target.activation)
        except Exception as error:  # The user's activation may raise anything.
            raise ValueError(
                f"convert: init={_MATCH!r} cannot evaluate the {target.module_class.__name__} at "
                f"{self._get_name(target)!r}: {error}. Pass a number as init, or exclude it"
            ) from error

    def _get_name(self, target: Target) -> str:
        return self._index.get_names(target.slots)[0]
