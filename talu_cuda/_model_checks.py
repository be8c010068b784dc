"""The models that `convert` and `fuse` reject."""

import gc
from collections.abc import Iterable

from torch import distributed, nn

# Matched by name, because importing these packages takes about a second.
_ENGINES = (
    "torch.nn.parallel.distributed",
    "torch.distributed.fsdp",
    "torch.distributed._composable",
    "torch.distributed.tensor",
)


def require_module(model: object, caller: str) -> None:
    if isinstance(model, nn.Module):
        return
    if isinstance(model, type):
        found = f"the class {model.__name__}. Build the model first"
    elif isinstance(model, dict):
        found = "a dict. Load a state dict into its model first"
    else:
        found = type(model).__name__
    raise TypeError(f"{caller}: model must be an nn.Module, but got {found}")


def is_distributed(value: object) -> bool:
    """Whether DDP, FSDP or DTensor made the class of ``value``."""
    return any(cls.__module__.startswith(_ENGINES) for cls in type(value).__mro__)


def require_unwrapped(model: nn.Module, changed_modules: Iterable[nn.Module]) -> None:
    """Raise if DDP, FSDP or DTensor is already set up, and so would not synchronize new alphas."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    modules = set(changed_modules)
    if any(map(is_distributed, model.parameters())) or (
        # The second search leaves out wrappers that were only waiting to be collected.
        _is_wrapped(modules) and (gc.collect(), _is_wrapped(modules))[1]
    ):
        raise ValueError(
            f"convert: model ({type(model).__name__}) is already distributed with DDP, FSDP or "
            "DTensor, so its new alphas would not be synchronized between ranks. Call convert "
            "first, then wrap or shard"
        )


def _is_wrapped(modules: set[nn.Module]) -> bool:
    # A module has no link to its wrapper, and convert(ddp.module) is as wrong as convert(ddp).
    return any(
        issubclass(type(candidate), nn.Module)
        and is_distributed(candidate)
        and hasattr(candidate, "training")
        and not modules.isdisjoint(candidate.modules())
        for candidate in gc.get_objects()
    )
