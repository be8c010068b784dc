"""The value that rewritten code holds in place of a tensor."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._ops.chain import Chain
from .._torch_compat import map_instances


@dataclass(eq=False, slots=True)
class PendingChain(Chain):
    """A chain that later operations may still extend. A copy by ``replace`` resets these fields.

    Attributes:
        builder, result: the `ChainBuilder` that evaluates it, and the `Deferred` that holds it.
        act: the TaLU module.
        layer: what runs the norm separately, or else the convolution of ``input_bias``.
        statistics: the buffers that the norm updates.
        dtype, needs_contiguous: what the separate ops' output has. A fused op keeps its input's.
        is_input_shared, is_residual_shared: whether the op must save a copy of that tensor.
        consumer_weight: set if a convolution is the result's only user.
    """

    builder: Any = field(default=None, init=False)
    result: Any = field(default=None, init=False)
    steps: tuple[str, ...] = field(default=(), init=False)
    act: Any = field(default=None, init=False)
    layer: Any = field(default=None, init=False)
    statistics: tuple[Any, ...] = field(default=(), init=False)
    dtype: Any = field(default=None, init=False)
    needs_contiguous: bool = field(default=False, init=False)
    is_input_shared: bool = field(default=False, init=False)
    is_residual_shared: bool = field(default=False, init=False)
    consumer_weight: Any = field(default=None, init=False)


class Deferred:
    """The result of ``chain`` on ``value``, or ``value`` itself if ``chain`` is None.

    Attributes:
        value: a strided tensor of no subclass, or None once a longer chain has taken this one over.
        is_exclusive: whether ``value`` is a temporary that no other code can read or overwrite.
        saved_input: a tensor that a layer upstream of ``value`` has saved for backward.
    """

    __slots__ = ("chain", "is_exclusive", "saved_input", "value")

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
