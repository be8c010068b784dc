"""TaLU for PyTorch: ``x`` where ``x > 0``, else ``alpha * tanh(x)``, with a trainable alpha."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import functional, reference
from ._ops.dispatch import backend
from .functional import add_talu, bias_talu, forward_backward, gated_talu, talu
from .modules import BatchNormTaLU1d, BatchNormTaLU2d, BatchNormTaLU3d, TaLU

if TYPE_CHECKING:
    from ._fusion.binding import fuse
    from ._fusion.report import fusion_report
    from .conversion import convert, get_parameter_groups

__version__ = "0.4.0"

__all__ = [
    "BatchNormTaLU1d",
    "BatchNormTaLU2d",
    "BatchNormTaLU3d",
    "TaLU",
    "add_talu",
    "backend",
    "bias_talu",
    "convert",
    "forward_backward",
    "functional",
    "fuse",
    "fusion_report",
    "gated_talu",
    "get_parameter_groups",
    "reference",
    "talu",
]

# Imported on first use, to keep `import talu_cuda` quick.
_LAZY_MODULES = {
    "convert": ".conversion",
    "fuse": "._fusion.binding",
    "fusion_report": "._fusion.report",
    "get_parameter_groups": ".conversion",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return getattr(import_module(_LAZY_MODULES[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
