"""The constructor in the pickles of fused modules. Never move or rename it."""

from torch import nn

from .._fusion.binding import bind_forward


def new_fused(cls: type[nn.Module]) -> nn.Module:
    """Return a fused, uninitialized instance of ``cls``."""
    module = cls.__new__(cls)
    bind_forward(module)
    return module
