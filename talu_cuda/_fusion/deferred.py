"""The value that rewritten code holds in place of a tensor."""

from collections.abc import Callable
from typing import Any

from .._ops.chain import Chain
from .._torch_compat import map_instances


class PendingChain(Chain):
    """A chain that later operations may still extend."""

    builder: Any = None  # The `ChainBuilder` that evaluates it.
    steps: tuple[str, ...] = ()
    act: Any = None  # The TaLU module.
    layer: Any = None  # What runs the norm separately, or else the convolution of ``input_bias``.
    statistics: tuple[Any, ...] = ()  # The buffers that the norm updates.
    is_residual_shared = False  # Whether other code may overwrite ``residual`` before backward.
    # What the separate ops would convert the input to. The fused op keeps its dtype and layout.
    dtype: Any = None
    needs_contiguous = False
    consumer_weight: Any = None  # Set if a convolution is the result's only user.


class Deferred:
    """The result of ``chain`` on ``value``, or ``value`` itself if ``chain`` is None.

    Attributes:
        value: a strided tensor of no subclass, or None once a longer chain has taken this one over.
        is_exclusive: whether ``value`` is a temporary that no other code can read or overwrite.
        saved_input: a tensor that a layer upstream of ``value`` has saved for backward.
    """

    def __init__(self, value: Any, is_exclusive: bool, saved_input: Any = None) -> None:
        self.value, self.is_exclusive, self.saved_input = value, is_exclusive, saved_input
        self.chain: Any = None

    # Rewritten code never calls the members below. They let a debugger read the variable.

    def read_tensor(self) -> Any:
        if self.value is None:
            raise AttributeError("this result was fused into its user; stop before that line")
        if self.chain is not None:
            self.chain.builder.evaluate_pending()
        self.is_exclusive = False
        return self.value

    def __repr__(self) -> str:
        return "<fused into its user>" if self.value is None else repr(self.read_tensor())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.read_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_instances(cls, cls.read_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _delegate_to_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.read_tensor(), name)(*args)


_ARITHMETIC = ("neg", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "pow", "matmul")
for _name in ("getitem", "lt", "le", "gt", "ge", *_ARITHMETIC):
    setattr(Deferred, f"__{_name}__", _delegate_to_tensor(f"__{_name}__"))
