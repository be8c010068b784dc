"""A rewritten method keeps the meaning of its Python."""

import contextlib
import functools
import logging
import random
import sys
import traceback
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from talu_cuda import TaLU, fuse, fusion_report

from .support import (
    NORM,
    Parts,
    Residual,
    assert_same_step,
    import_source,
    make_fused_and_unfused,
    make_images,
    make_parent,
)

SCALE = 2.0
FLIP = False
CALLS = 0
LOG = []
CASES = []


def register_case(forward):
    CASES.append(forward)
    return forward


def get_if_positive(x):
    return x if x.sum() > 0 else None


def append_first(items):
    if items[0].numel():
        items.append(items[0])


@register_case
def random_numbers(self, x):
    return self.act(self.bn(x)) * random.random() + torch.rand(5, dtype=x.dtype)


@register_case
def shapes(self, x):
    batch, channels, _, _ = x.shape
    return self.act(self.bn(x)).view(batch, channels, -1)[..., : len(x) - 1] ** 2


@register_case
def in_place_operators(self, x):
    out = alias = self.act(self.bn(x)) + 1
    out *= 2
    out[:, [0]] = -1.0
    return [alias, -out]


@register_case
def loops(self, x):
    for index, layer in enumerate(self.layers[::-1]):
        x = layer(x) if index < len(self.layers) else x
    outputs = [getattr(self, f"{name}")(x) for name in ("conv", "other")]
    return torch.stack(outputs).sum(0)


@register_case
def optional_attributes(self, x):
    if hasattr(self, "absent") or getattr(self, "missing", 0) or "wide" not in self.config.mode:
        x = -x
    return F.dropout(self.act(self.bn(x)), 0.5, self.training)


@register_case
def helper_with_control_flow(self, x):
    return self.act(self.bn(get_if_positive(x.abs())))


@register_case
def checkpointed_child(self, x):
    return self.act(self.bn(checkpoint(self.conv, x, use_reentrant=False)))


@register_case
def branch_on_data(self, x):
    return self.act(self.bn(x)) if x.sum() > 0 else x


@register_case
def branch_on_chance(self, x):
    return self.act(self.bn(x)) if random.random() < 2 else x


@register_case
def branch_on_grad_mode(self, x):
    return self.act(self.bn(x)) if torch.is_grad_enabled() else x


@register_case
def branch_on_type(self, x):
    out = self.act(self.bn(x))
    return out if isinstance(out, torch.Tensor) else x


@register_case
def result_may_be_none(self, x):
    extra = get_if_positive(-x.abs())
    return self.act(self.bn(x if extra is None else extra))


@register_case
def reassigned_argument(self, x, extra=None):
    extra = get_if_positive(-x.abs())
    return self.act(self.bn(x if extra is None else extra))


@register_case
def same_object(self, x):
    out = self.act(self.bn(x))
    return out if x.contiguous() is x else -out


@register_case
def with_block(self, x):
    with torch.no_grad():
        scale = self.conv(x)
    return self.act(self.bn(x)) * scale


@register_case
def try_block(self, x):
    try:
        x = x.view(7, -1)
    except RuntimeError:
        x = x + 1
    return self.act(self.bn(x))


@register_case
def attribute_write(self, x):
    self.count += 1
    return self.act(self.bn(x)) * self.count


@register_case
def list_changed_elsewhere(self, x):
    items = [self.act(self.bn(x))]
    append_first(items)
    return items


@register_case
def text_of_a_value(self, x):
    return self.act(self.bn(x)) * len(f"{x.dim()}")


@register_case
def loop_over_a_tensor(self, x):
    return [row * 2 for row in self.act(self.bn(x))]


@register_case
def suppressed_exception(self, x):
    x = self.conv(x)
    with contextlib.suppress(RuntimeError):
        x = self.bn2(x).view(7, -1)
    return self.act(self.bn(x))


@register_case
def caught_layer_error(self, x):
    y = x
    try:
        y = self.bn2(x[:1, :, :1, :1])
    except ValueError:
        y = y * 2
    finally:
        x = x + 1
    return self.act(self.bn(x)) + y


@register_case
def return_from_with_in_match(self, x):
    out = self.act(self.bn(x))
    match x.shape:
        case [_, 3, *_]:
            return out, out * self.get_constant(x)


@register_case
def in_place_add_without_grad(self, x):
    out = self.conv(x)
    torch.set_grad_enabled(False)
    out += x
    torch.set_grad_enabled(True)
    return self.act(self.bn(out))


@register_case
def captured_variable(self, x):
    def get_first():
        return first

    first = self.bn2(x)
    return self.act_(first) + get_first() + self.act(self.bn(x))


@register_case
def comprehension_reads_twice(self, x):
    out = self.bn2(x)
    parts = [self.act(out) for _ in range(2)]
    return *parts, self.act(self.bn(x))


@register_case
def loop_reads_in_next_iteration(self, x):
    out, total, index = self.bn2(x), 0, 0
    out = self.bn2(out)
    while (index := index + 1) < 4:
        if index == 2:
            continue
        total = total - self.act(out)
    return total, self.act(self.bn(x))


@register_case
def statistics_alias_from_before_the_call(self, x):
    mean = self.bn2.running_mean.view(1, 3, 1, 1)
    before = x + mean
    y = self.bn2(x)
    after = x + mean
    return y, before, after, self.act(self.bn(x))


@register_case
def unusual_syntax(self, x):
    first: torch.Tensor = self.bn(x)
    first = self.act(first)
    table = {"a": 1, "b": [*x.shape[1:]]}
    mask = x > 1
    mask &= x < 2
    del x
    return first[..., 1:, None] * len(f"{table!r:>{40}}") * mask[..., 1:, None]


def get_constant(self, x):
    match x.dim():
        case 4:
            with torch.no_grad():
                return self.bn2(x)


@pytest.mark.parametrize("forward", CASES)
def test_forward(forward, fused_call_counts):
    layers = nn.ModuleList([TaLU(), nn.BatchNorm2d(3)])
    config = SimpleNamespace(mode="very wide")
    model = make_parent(forward, layers=layers, config=config, count=0)
    type(model).get_constant = get_constant
    fused, unfused = make_fused_and_unfused(model)
    fusion_report(fused)
    assert fused.count == 0
    assert_same_step(fused, unfused, make_images().abs())
    assert fused_call_counts[NORM] == 2


def test_side_effects_happen_on_each_call_and_never_while_fusing(capsys, fused_call_counts):
    def count():
        global CALLS
        CALLS += 1

    def forward(self, x):
        print("forward")
        LOG.append(x)
        self.history.append(1)
        count()
        return self.act(self.bn(x)) * len(self.history) * CALLS

    before = (CALLS, len(LOG))
    model = fuse(make_parent(forward, history=[]).double())
    fusion_report(model)
    assert (CALLS, len(LOG), model.history, capsys.readouterr().out) == (*before, [], "")
    x = make_images()
    for calls in (1, 2):
        torch.testing.assert_close(model(x), model.act(model.bn(x)) * calls * (before[0] + calls))
    assert (len(LOG), capsys.readouterr().out) == (before[1] + 2, "forward\n" * 2)
    assert fused_call_counts == {NORM: 2}


def test_globals_and_closures_are_read_on_each_call(monkeypatch, fused_call_counts):
    offset = 1

    def forward(self, x):
        out = self.act(self.bn(x)) * SCALE + offset
        return -out if FLIP or offset > 5 else out

    fused, unfused = make_fused_and_unfused(make_parent(forward))
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3.0)
    for flip, offset in [(False, 2), (True, 2), (False, 6)]:  # noqa: B007
        monkeypatch.setattr(sys.modules[__name__], "FLIP", flip)
        assert_same_step(fused, unfused, make_images())
    assert fused_call_counts == {NORM: 6}


def test_arguments_keep_their_meaning(fused_call_counts):
    def forward(self, x, mask=None, /, flip=False, *more, scale=1.0, **rest):
        if mask is not None:
            x = x * mask
        out = self.act(self.bn(x)) * scale + len(more) + len(rest)
        return -out if flip else out

    fused, unfused = make_fused_and_unfused(make_parent(forward))
    assert_same_step(fused, unfused, make_images())
    assert_same_step(
        fused, unfused, make_images(), make_images(), flip=True, scale=torch.tensor(2.0)
    )
    assert fused_call_counts == {NORM: 4}
    assert_same_step(fused, unfused, make_images(), extra=1)
    assert fused_call_counts == {NORM: 6}
    with pytest.raises(TypeError, match="missing 1 required"):
        fused()


def test_methods_properties_and_super(fused_call_counts):
    class Base(Parts):
        @property
        def norm(self):
            return self.bn

        def features(self, x, extra=None):
            return self.norm(x if extra is None else x + extra)

        def forward(self, x):
            return self.features(x)

    class Derived(Base):
        def forward(self, x):
            return self.act(super().forward(x))

    fused, unfused = make_fused_and_unfused(Derived())
    assert_same_step(fused, unfused, make_images())
    assert fused_call_counts == {NORM: 2}
    Base.features = lambda self, x: self.bn(x).sin()
    assert_same_step(fused, unfused, make_images())
    Derived.forward = lambda self, x: self.act(self.bn2(-x))
    assert_same_step(fused, unfused, make_images())


def test_state_that_a_child_writes_is_read_after_the_child_ran():
    class Router(nn.Module):
        penalty = None

        def forward(self, x):
            self.penalty = x.mean()
            return x

    def reads(self, x):
        return self.act(self.bn(self.router(x))) + self.router.penalty

    def branches(self, x):
        out = self.act(self.bn(self.router(x)))
        return out if self.router.penalty is None else out + self.router.penalty

    for forward in (reads, branches):
        assert_same_step(
            *make_fused_and_unfused(make_parent(forward, router=Router())), make_images()
        )


def test_state_shared_with_a_child_is_read_after_the_child_ran():
    class Flipper(nn.Module):
        def forward(self, x):
            self.shared.flag = not self.shared.flag
            return x

    def forward(self, x):
        out = self.act(self.bn(self.flipper(x)))
        return -out if self.shared.flag else out

    model = make_parent(forward, flipper=Flipper(), shared=SimpleNamespace(flag=False))
    model.flipper.shared = model.shared
    assert_same_step(*make_fused_and_unfused(model), make_images())


def branches_on_flag(self, x):
    out = self.act(self.bn(self.inner(x)))
    return -out if self.flag else out


@pytest.mark.parametrize("hook_first", [True, False])
def test_hook_that_flips_the_parents_flag(hook_first):
    def add_hook(model):
        model.inner.register_forward_hook(lambda *_: setattr(model, "flag", not model.flag))

    unfused, fused = (make_parent(branches_on_flag, inner=nn.Tanh(), flag=False) for _ in range(2))
    fused.load_state_dict(unfused.state_dict())
    add_hook(unfused.double())
    for step in (add_hook, fuse) if hook_first else (fuse, add_hook):
        step(fused.double())
    assert_same_step(fused, unfused, make_images())


class FlagFlipper:
    def __init__(self, model):
        self.model = weakref.ref(model)

    def __call__(self, *_):
        self.model().flag = not self.model().flag


@pytest.mark.parametrize("name", ["inner", "inner.0"])
@pytest.mark.parametrize("harmless_hook", ["none", "kept", "removed"])
def test_later_hook_at_any_depth_may_flip_the_parents_flag(name, harmless_hook, fused_call_counts):
    fused, unfused = make_fused_and_unfused(
        make_parent(branches_on_flag, inner=nn.Sequential(nn.Tanh()), flag=False)
    )
    if harmless_hook != "none":
        handle = fused.get_submodule(name).register_forward_hook(lambda *_: None)
        assert_same_step(fused, unfused, make_images())
        assert fused_call_counts == {NORM: 2}
    if harmless_hook == "removed":
        handle.remove()
    for model in (fused, unfused):
        model.get_submodule(name).register_forward_hook(FlagFlipper(model))
    assert_same_step(fused, unfused, make_images())


def test_state_that_a_child_writes_to_a_class_or_a_closure():
    class State:
        flag = False

    flag = False

    class Flipper(nn.Module):
        def flip(self):
            nonlocal flag
            State.flag = flag = True

        def forward(self, x):
            self.flip()
            return x

    def reads_class(self, x):
        return self.act(self.bn(self.inner(x))) * (-1 if State.flag else 1)

    def reads_closure(self, x):
        return self.act(self.bn(self.inner(x))) * (-1 if flag else 1)

    for forward in (reads_class, reads_closure):
        State.flag = flag = False
        assert_same_step(
            *make_fused_and_unfused(make_parent(forward, inner=Flipper())), make_images()
        )


def test_iterator_argument_is_consumed_once():
    def loops(self, x, more=()):
        return self.act(self.bn(x)) + sum(more)

    def searches(self, x, more=()):
        return self.act(self.bn(x)) * (2 if 1 in more else 3)

    x = make_images()
    for forward in (loops, searches):
        fused, unfused = make_fused_and_unfused(make_parent(forward))
        torch.testing.assert_close(fused(x, iter([1, 5])), unfused(x, iter([1, 5])))


def test_exact_type_test_takes_the_same_branch():
    def forward(self, x):
        return self.block(x) if type(self.block) is Residual else x

    fused, unfused = make_fused_and_unfused(make_parent(forward, block=Residual()))
    assert_same_step(fused, unfused, make_images())
    assert len(fusion_report(fused).fused) == 2


def double_output(forward):
    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        return 2 * forward(*args, **kwargs)

    return wrapper


def test_decorated_forward_is_fused_and_keeps_its_decorator(fused_call_counts):
    model = nn.Sequential(make_parent(double_output(shapes)))
    assert_same_step(*make_fused_and_unfused(model), make_images())
    assert fused_call_counts == {NORM: 2}


def test_wrapper_added_to_the_class_after_fuse_runs(monkeypatch):
    fused, unfused = make_fused_and_unfused(nn.Sequential(Residual()))
    monkeypatch.setattr(Residual, "forward", double_output(Residual.forward))
    assert_same_step(fused, unfused, make_images())


def read_locals(self, x):
    out = self.bn(x)
    return self.act(locals()["out"])


def yield_output(self, x):
    yield self.act(self.bn(x))


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"__reduce__": lambda self: (Parts, ())}, "defines its own pickling"),
        ({"forward": lambda self, x: self.act(self.bn(x))}, "is a lambda"),
        ({"forward": functools.partialmethod(shapes)}, "is not a Python function"),
        ({"forward": read_locals}, "through locals()"),
        ({"forward": yield_output}, "is a generator"),
    ],
)
def test_forward_that_cannot_be_rewritten_is_reported(members, reason):
    model = fuse(type("Parent", (Parts,), {"forward": shapes, **members})())
    assert "forward" not in vars(model)
    assert reason in fusion_report(model)[0].reason


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred since 3.14")
def test_annotations_are_not_evaluated(tmp_path, fused_call_counts):
    source = "def forward(self, x: Missing) -> Missing:\n    return self.act(self.bn(x))\n"
    model = make_parent(import_source(tmp_path / "annotated.py", source).forward)
    assert_same_step(*make_fused_and_unfused(model), make_images())
    assert fused_call_counts == {NORM: 2}


def test_property_reads_updated_statistics():
    class Model(Parts):
        @property
        def scale(self):
            return self.bn.running_var.mean()

        def forward(self, x):
            y = self.bn(x)
            scale = self.scale
            return self.act(y) * scale

    assert_same_step(*make_fused_and_unfused(Model()), make_images())


def test_exception_leaves_the_statistics_as_the_unfused_model_does():
    def forward(self, x):
        out = self.bn(x)
        return self.act(out + self.conv(x[:, :2]))

    models, x = make_fused_and_unfused(make_parent(forward)), make_images()
    for model in models:
        with pytest.raises(RuntimeError, match="3 channels"):
            model(x)
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_warnings_logs_and_tracebacks_name_the_users_line(caplog):
    def forward(self, x):
        warnings.warn("message", stacklevel=1)
        logging.getLogger("model").warning("message")
        out = self.bn(x)
        return self.act(out)

    with pytest.warns(UserWarning) as records, pytest.raises(RuntimeError) as raised:
        fuse(make_parent(forward))(torch.randn(2, 4, 3, 3))
    assert (records[0].filename, caplog.records[0].pathname) == (__file__, __file__)
    frames = [frame for frame in traceback.extract_tb(raised.tb) if frame.filename == __file__]
    assert frames[-1].line == "out = self.bn(x)"
