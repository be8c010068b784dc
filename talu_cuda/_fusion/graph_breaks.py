"""Keep the sites of a method fused when ``torch.compile`` splits it at a graph break.

Dynamo then compiles the rewritten body in pieces, and carries the context from one to the next. It
runs the call that caused the break eagerly, and the whole frame if the break is in a loop.
"""

import inspect
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._torch_compat import skip_top_level_frames
from .rewriter import CONTEXT, Rewritten
from .runtime import Context


class ResumableContext(Context):
    """When it runs eagerly, it leaves each callee to the user's frame, where Dynamo compiles it."""

    def __init__(self) -> None:
        super().__init__(False)
        self.is_compiling, self.hooked_modules = True, None

    def find_rewritten(self, function: Any) -> Rewritten | None:
        return super().find_rewritten(function) if is_dynamo_compiling() else None

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> bool:
        if super().call(function, *args, **kwargs):
            return True
        if not (is_dynamo_compiling() or isinstance(function, nn.Module)):
            rewritten = super().find_rewritten(function)
            if rewritten is not None and (body := rewritten.get_resumable_body()):
                kwargs, args, _ = self.stack[-3:]
                self.stack[-3:] = {**kwargs, CONTEXT: self}, (function.__self__, *args), body
        return False


# All models share this code, so compiling it alone would exceed Dynamo's recompilation limit.
for _cls in (*ResumableContext.__mro__, Rewritten):
    skip_top_level_frames(*filter(inspect.isfunction, vars(_cls).values()), is_recursive=True)
