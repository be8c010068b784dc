"""Create a subclass with the name of its first base, without running the base's hooks."""

import abc
import copyreg
import functools
from typing import Any

from .reload_guard import get_codes

# The class attribute that holds `(function, arguments)`, which create the subclass again.
REDUCE_VALUE = "_talu_reduce_value"


def make_subclass(metaclass: type, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    """Return a subclass with the name, module and docstring of ``bases[0]``."""
    cls = bases[0]
    identity = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    identity["__firstlineno__"] = vars(cls).get("__firstlineno__")  # For inspect.getsource.
    return _get_metaclass(metaclass)(cls.__name__, bases, identity | namespace)


class _ConvertedClass(type):
    """The metaclass of the subclasses. cloudpickle calls it too, to rebuild them by value."""

    def __init_subclass__(cls) -> None:
        copyreg.pickle(cls, lambda each: vars(each).get(REDUCE_VALUE, each.__qualname__))

    def __new__(mcs, name: str, bases: tuple[type, ...], /, *args: Any, **kwargs: Any) -> Any:
        base = bases[0]
        if name != base.__name__:  # Another library subclasses a converted class.
            return super().__new__(mcs, name, bases, *args, **kwargs)
        # A registry in the user's metaclass or `__init_subclass__` would replace the entry of
        # `base`. Python cannot skip that hook, so it is shadowed for the duration of this call.
        hook = vars(base).get("__init_subclass__")
        type.__setattr__(base, "__init_subclass__", classmethod(lambda _: None))
        try:
            cls = type.__new__(mcs, name, bases, *args)
        finally:
            if hook is None:
                type.__delattr__(base, "__init_subclass__")
            else:
                type.__setattr__(base, "__init_subclass__", hook)
        if isinstance(cls, abc.ABCMeta):
            abc._abc_init(cls)  # type: ignore[attr-defined]  # The rest of `ABCMeta.__new__`.
        return cls

    def __init__(cls, name: str, bases: tuple[type, ...], /, *args: Any, **kwargs: Any) -> None:
        if name != bases[0].__name__:
            super().__init__(name, bases, *args, **kwargs)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        # `type(module)(...)` would lack the TaLU children, so it builds an unconverted module.
        if REDUCE_VALUE in vars(cls):
            return cls.__bases__[0](*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __setattr__(cls, name: str, value: Any) -> None:
        # In the process that has the class, cloudpickle overwrites each method with a copy, for
        # which `fuse` has no syntax tree.
        old = vars(cls).get(name)
        if not (hasattr(old, "__code__") and get_codes(old) == get_codes(value)):
            super().__setattr__(name, value)


@functools.cache
def _get_metaclass(base: type) -> type:
    return type(_ConvertedClass.__name__, (_ConvertedClass, base), {})
