"""functional=True converts each call site, for every entry point of the module and in copies."""

import abc
import gc
import operator
import pickle
import sys
import traceback
import weakref
from collections import OrderedDict, deque, namedtuple
from dataclasses import make_dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import fx, nn, relu
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.testing import assert_close

from talu_cuda import TaLU, convert, fuse, fusion_report

from .support import (
    ReluAsTalu,
    assert_raises_without_mutation,
    compute_talu,
    get_talus,
    get_warning_lines,
    over_copy_functions,
)

pytestmark = pytest.mark.filterwarnings("error:convert")

ALPHA = 0.5
GLOBAL_PARTIAL, GLOBAL_MODULE = partial(F.relu, inplace=True), nn.ReLU()


def convert_and_check(model, run=lambda model, x: model(x)):
    """Convert ``model``, and compare its output, input mutation and gradient with the oracle's."""

    def run_step():
        leaf = x.clone().requires_grad_()
        input = leaf.clone()
        output = run(model, input)
        return output, input, torch.autograd.grad(output.square().sum(), leaf)

    x = torch.randn(8, 4)
    with ReluAsTalu(ALPHA):
        expected = run_step()
    convert(model, init=ALPHA, functional=True)
    assert_close(run_step(), expected)
    return model


class Spellings(nn.Module):
    def forward(self, x):
        import torch.nn.functional as local_functional
        from torch import relu as local_relu

        outputs = [F.relu(x), torch.relu(x), x.relu(), relu(x), torch.Tensor.relu(x)]
        outputs += [nn.functional.relu(input=x), F.relu(x, False), (x + 1).relu().sub(1).relu()]
        outputs += [nn.ReLU()(x), GLOBAL_MODULE(x), local_functional.relu(x), local_relu(x)]
        return torch.stack(outputs)


class InPlace(nn.Module):
    def forward(self, x):
        F.relu(x, inplace=True)
        F.relu(x, True)
        F.relu_(x)
        torch.relu_(x)
        nn.ReLU(True)(x)
        GLOBAL_PARTIAL(x)
        return x.relu_() + GLOBAL_PARTIAL(x, inplace=False)


class Nested(nn.Module):
    def forward(self, x):
        def apply_twice(y):
            return F.relu(F.relu(y) * 2)

        for _ in range(2):
            x = sum(F.relu(part) for part in [apply_twice(x), -x])
        return (lambda: self.__finish(x))()

    @torch.autocast("cpu", enabled=False)
    def __finish(self, x, *, scale=3):
        return F.relu(x * scale)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward_features(self, x):
        return F.relu(self.fc(x))

    def forward(self, x):
        return F.relu(self.forward_features(x) * 2)

    predict = forward


class Middle(Base, abc.ABC):
    def forward(self, x):
        return super().forward(x) - 1


class Child(Middle):
    def forward(self, x):
        return F.relu(super().forward(x))

    def run_parent(self, x):
        return super().forward(x)


class ExplicitChild(Base):
    def forward(self, x):
        return Base.forward(self, x) - 1


class IndirectChild(Base):
    def forward(self, x):
        return operator.call(Base.forward, self, x)


class OverridingChild(Base):
    def forward(self, x):
        return self.forward_features(x)

    predict = forward


@pytest.mark.parametrize(
    ("cls", "names"),
    [
        (Spellings, [f"forward_relu_{index}" for index in range(13)]),
        (InPlace, [f"forward_relu_{index}" for index in range(8)]),
        (Nested, ["forward_relu_0", "forward_relu_1", "forward_relu_2", "Nested__finish_relu_0"]),
        (Base, ["forward_relu_0", "forward_features_relu_0"]),
        (Child, ["forward_relu_0", "forward_relu_1", "forward_features_relu_0"]),
        (IndirectChild, ["forward_relu_0", "forward_features_relu_0"]),
        (ExplicitChild, ["forward_relu_0", "forward_features_relu_0"]),
        (OverridingChild, ["forward_features_relu_0"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_call_site_gets_a_talu_with_a_stable_name(cls, names):
    model = convert_and_check(cls())
    assert list(get_talus(model)) == names
    model(torch.randn(8, 4)).sum().backward()
    assert all(act.alpha.grad is not None for act in get_talus(model).values())


def test_sites_are_numbered_in_evaluation_order():
    class Model(nn.Module):
        def forward(self, x):
            return F.relu(F.relu(x) * 3)

    model, x = convert(Model(), functional=True), -torch.rand(4)
    nn.init.constant_(model.forward_relu_0.alpha, 0.25)
    assert_close(model(x), compute_talu(compute_talu(x, 0.25) * 3))


@pytest.mark.parametrize("inplace", [False, True])
def test_inplace_may_be_decided_at_run_time(inplace):
    class Model(nn.Module):
        def forward(self, x, inplace):
            return F.relu(x, inplace=inplace) * 2

    convert_and_check(Model(), lambda model, x: model(x, inplace))


@pytest.mark.parametrize(
    "method", ["forward", "forward_features", "predict", "run_parent", "bound"]
)
def test_methods_called_directly_are_converted(method):
    model = Child()
    model.bound = model.forward_features
    convert_and_check(model, lambda model, x: getattr(model, method)(x))


def test_method_stored_by_another_module_is_converted():
    model = nn.Sequential(Base())
    model.extract = model[0].forward_features
    convert_and_check(model, lambda model, x: model.extract(x))


over_references = pytest.mark.parametrize(
    "select",
    [lambda model: model[0].forward_features, lambda model: model[1].forward, lambda m: m[1]],
    ids=["method", "activation's method", "activation"],
)


@over_references
@pytest.mark.parametrize(
    "make_holder",
    [
        SimpleNamespace,
        namedtuple("Steps", "step"),
        make_dataclass("Steps", ["step"], frozen=True, slots=True),
    ],
)
def test_reference_in_another_object_is_reported_and_unchanged(make_holder, select):
    model = nn.Sequential(Base(), nn.ReLU())
    step = select(model)
    model.holder = holder = make_holder(step=step)
    with pytest.warns(UserWarning, match=r"1 x relu\(\) in Sequential.holder"):
        convert(model, functional=True)
    assert model.holder is holder and holder.step is step


def test_held_objects_run_no_code():
    class Guarded:
        __slots__ = ("unset",)

        def __getattr__(self, name):
            raise KeyError(name)

    model = nn.Sequential(nn.ReLU())
    proxies = [weakref.proxy(model), weakref.proxy(nn.ReLU())]
    model.holder = SimpleNamespace(guarded=Guarded(), proxies=proxies)
    assert type(convert(model)[0]) is TaLU


class Delegator(Base):
    def __init__(self):
        super().__init__()
        self.other = Base()

    def forward(self, x):
        scale = 2 if type(self.other).forward is Base.forward else 1
        return scale * operator.call(Base.forward, self.other, x), super().forward(x)


def test_base_method_of_another_receiver_stays():
    model, x = Delegator(), torch.randn(8, 4)
    expected = model(x)
    actual = convert(model, functional=True, exclude="other.*")(x)
    assert torch.equal(actual[0], expected[0]) and not torch.equal(actual[1], expected[1])


@over_references
def test_reference_in_a_collection_or_a_partial_is_converted(select):
    def run(model, x):
        functions = [model.steps[0], model.table["step"], model.queue[0], model.wrapper]
        functions.append(model.closure)
        return torch.stack([function(x) for function in functions])

    model = nn.Sequential(Base(), nn.ReLU())
    step = select(model)
    model.steps, model.table = [step], OrderedDict(step=step)
    model.queue, model.wrapper = deque([step]), partial(operator.call, step)
    captured = [step]
    model.closure = lambda x: captured[0](x)
    convert_and_check(model, run)


CAPTURES = {
    "fx": lambda model, x: fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
    "replica": lambda model, x: model._replicate_for_data_parallel(),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_captured_graph_is_converted(name):
    model, x = convert_and_check(Child()), torch.randn(8, 4)
    assert_close(CAPTURES[name](model, x)(x), model(x))


@over_copy_functions
@pytest.mark.parametrize("cls", [Child, ExplicitChild, Nested])
def test_copy_is_converted_and_independent(copy_model, cls):
    model, x = convert_and_check(cls()), torch.randn(8, 4)
    copied, expected = copy_model(model), model(x)
    assert type(copied) is type(model)
    assert torch.equal(copied(x), expected)
    nn.init.zeros_(copied.forward_relu_0.alpha)
    assert not torch.equal(copied(x), expected)
    assert torch.equal(model(x), expected)


class PickledOnce(Child):
    pass


def test_pickle_rebuilds_the_class():
    model, x = convert_and_check(PickledOnce()), torch.randn(8, 4)
    data, expected, reference = pickle.dumps(model), model(x).detach(), weakref.ref(type(model))
    del model
    gc.collect()
    assert reference() is None
    assert torch.equal(pickle.loads(data)(x), expected)


def test_pickle_of_a_class_that_changed_raises(monkeypatch):
    data = pickle.dumps(convert(Base(), functional=True))
    monkeypatch.setattr(Base, "forward", OverridingChild.forward)
    with pytest.raises(Exception, match=r"Base was converted with .*forward_relu_0.* has changed"):
        pickle.loads(data)


def test_state_dict_loads_into_a_new_conversion():
    model, x = convert(Child(), init=0.25, functional=True), torch.randn(8, 4)
    restored = convert(Child(), functional=True)
    restored.load_state_dict(model.state_dict())
    assert torch.equal(restored(x), model(x))


def test_original_class_is_unchanged_and_shared_by_instances():
    model, x = convert(nn.Sequential(Base(), Base()).eval(), functional=True), torch.randn(8, 4)
    assert type(model[0]) is type(model[1]) and isinstance(model[0], Base)
    assert type(model[0]).__name__ == "Base"
    assert len(get_talus(model)) == 4 and not any(m.training for m in model.modules())
    for fresh in (Base(), type(model[0])()):
        assert type(fresh) is Base and fresh(x).min() == 0


class Generic[T](nn.Module):
    pass


@pytest.mark.parametrize("root", [nn.Module, Generic], ids=["plain", "generic"])
def test_registries_of_subclasses_are_untouched(root):
    registrations = []

    class Registering(abc.ABCMeta):
        def __new__(mcs, name, bases, namespace, **kwargs):
            cls = super().__new__(mcs, name, bases, namespace, **kwargs)
            registrations.append(cls)
            return cls

        def __init__(cls, *args, **kwargs):
            registrations.append(cls)

    class Registered(root, metaclass=Registering):
        def __init_subclass__(cls, *, key):
            registrations.append(cls)

    class Small(Registered, key="small"):
        def forward(self, x):
            return F.relu(x)

    class Large(Small, key="large"):
        def forward(self, x):
            return super().forward(x) * 2

    expected = list(registrations), [set(vars(cls)) for cls in Large.__mro__]
    model = convert_and_check(Large())
    assert (registrations, [set(vars(cls)) for cls in Large.__mro__]) == expected
    assert isinstance(model, Small) and not isinstance(Large(), type(model))
    # `__subclasses__` lists the converted classes, and each builds its original.
    assert {type(cls()) for cls in Small.__subclasses__()} == {Small, Large}


def test_converted_module_may_be_parametrized():
    model, x = convert_and_check(Base()), torch.randn(8, 4)
    model.scale, expected = nn.Parameter(torch.ones(1)), model(x)
    parametrize.register_parametrization(model, "scale", nn.Identity())
    assert torch.equal(model(x), expected)


class Rectifiers(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.stored = nn.ReLU(), F.relu

    def forward(self, x):
        return [self.module(x + x), self.stored(x), F.relu(x + x), x.relu(), x.clone().relu_()]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("prepare", [lambda model: model, fuse], ids=["unfused", "fused"])
@pytest.mark.parametrize(
    "transform", [torch.Tensor.long, torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr]
)
def test_integer_and_sparse_input_stays_relu(transform, prepare):
    x = transform(torch.tensor([[-2.0, 0.0, 3.0]]))
    assert_close(prepare(convert(Rectifiers(), functional=True))(x), Rectifiers()(x))


class Mixed(nn.Module):
    def forward(self, x):
        return F.leaky_relu(F.relu(x) * 2, 0.1, True) + F.gelu(x, approximate="tanh")


def test_types_selects_the_functions_and_conversions_add_up():
    model, x = Mixed(), torch.randn(8)
    _, line = get_warning_lines(model, types=(nn.GELU, nn.LeakyReLU), functional=True)
    assert line.startswith("1 x relu() in Mixed.forward: add nn.ReLU to types.")
    assert_close(model(x), compute_talu(x.relu() * 2) + compute_talu(x))
    model = pickle.loads(pickle.dumps(convert(model, functional=True)))
    assert_close(model(x), compute_talu(compute_talu(x) * 2) + compute_talu(x))
    assert {name: act.inplace for name, act in get_talus(model).items()} == {
        "forward_leaky_relu_0": True,
        "forward_gelu_0": False,
        "forward_relu_0": False,
    }


@pytest.mark.parametrize("function", [F.relu, torch.relu_, GLOBAL_PARTIAL])
def test_stored_function_becomes_a_child(function):
    class Model(nn.Module):
        def forward(self, x):
            return self.act(x) * 2

    model = Model()
    model.act = function
    assert type(convert_and_check(model)) is Model and type(model.act) is TaLU


class BasicBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.bn1, self.bn2 = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def forward_features(self, x):
        return F.relu(self.bn1(x), inplace=True)

    def forward(self, x):
        out = self.bn2(self.fc(self.forward_features(x)))
        out += x
        return out.relu()


class DerivedBlock(BasicBlock):
    def forward(self, x):
        return super().forward(x) * 2


def test_fuse_continues_a_chain_into_a_converted_method():
    class Model(BasicBlock):
        def activate(self, x):
            return F.relu(x)

        def forward_features(self, x):
            return self.activate(self.bn1(x))

    report = fusion_report(fuse(convert_and_check(Model())), torch.randn(8, 4))
    assert {site.activation for site in report.fused} == {"activate_relu_0", "forward_relu_0"}


@over_copy_functions
@pytest.mark.parametrize("cls", [BasicBlock, DerivedBlock])
def test_fuse_fuses_converted_call_sites_in_the_model_and_its_copies(copy_model, cls):
    model, x = convert_and_check(cls()), torch.randn(8, 4)
    expected = model(x)
    for fused in (fuse(model), copy_model(model)):
        assert_close(fused(x), expected)
        assert {site.activation: site.pattern for site in fusion_report(fused, x).fused} == {
            "forward_features_relu_0": "BatchNorm -> TaLU",
            "forward_relu_0": "BatchNorm -> add -> TaLU",
        }


def test_convert_after_fuse_replaces_modules_but_rejects_calls():
    model = BasicBlock()
    model.act, model.extra = TaLU(), nn.ReLU()
    fuse(model)
    assert_raises_without_mutation(model, ValueError, "Call convert before fuse", functional=True)
    assert [line.partition(". ")[0] for line in get_warning_lines(model)[1:]] == [
        "1 x relu() in BasicBlock.forward: pass functional=True",
        "1 x relu() in BasicBlock.forward_features: pass functional=True",
    ]
    assert type(model.extra) is TaLU


def test_traceback_shows_the_source_line():
    with pytest.raises(RuntimeError) as caught:
        convert(Base(), functional=True)(torch.ones(3))
    assert "return F.relu(self.fc(x))" in [frame.line for frame in traceback.extract_tb(caught.tb)]


SOURCE = """
import torch
{lazy}import torch.nn.functional as F

class Model(torch.nn.Module):
    def forward(self, x):
        return F.relu(self.relu(x))
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_lazily_imported_function_is_converted(tmp_path):
    (tmp_path / "model.py").write_text(SOURCE.format(lazy="lazy "))
    namespace = {"__name__": "model"}
    exec(compile((tmp_path / "model.py").read_text(), tmp_path / "model.py", "exec"), namespace)
    assert list(get_talus(convert(namespace["Model"](), functional=True))) == ["forward_relu_0"]


def test_class_without_source_raises_only_if_it_has_calls():
    namespace = {"__name__": "generated"}
    exec(SOURCE.format(lazy=""), namespace)
    model = namespace["Model"]()
    model.relu = nn.ReLU()
    message = r"model \(Model\).*source of Model.forward is not available"
    assert_raises_without_mutation(model, ValueError, message, functional=True)
    assert get_warning_lines(model)[1].startswith("1 x relu() in Model.forward")

    exec(SOURCE.format(lazy="").replace("F.relu", ""), namespace)
    model = namespace["Model"]()
    model.relu = nn.ReLU()
    assert list(get_talus(convert(model, functional=True))) == ["relu"]


class Container(nn.Sequential):
    def forward(self, x):
        return F.relu(super().forward(x))


class IteratesChildren(nn.Module):
    def forward(self, x):
        for layer in self._modules.values():
            x = F.relu(layer(x))
        return x


class IteratesGrandchildren(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = Base()

    def forward(self, x):
        return [layer(x) for layer in self.body.children()]


class Starred(nn.Module):
    def forward(self, *args):
        return F.relu(*args)


class ShadowsSelf(nn.Module):
    def forward(self, x):
        return (lambda self: F.relu(self))(x)


def set_attribute(module, name, value):
    setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (Container, "it is a container"),
        (IteratesChildren, "IteratesChildren iterates its children"),
        (IteratesGrandchildren, "IteratesGrandchildren iterates its children"),
        (Starred, r"\*args"),
        (ShadowsSelf, "assigns that name again"),
        (lambda: set_attribute(Base(), "forward_relu_0", 1), "already has an attribute"),
        (lambda: set_attribute(Base(), "forward", torch.neg), "replaced on the instance"),
        (lambda: fx.symbolic_trace(Base()), "its class is generated"),
        (
            lambda: parametrize.register_parametrization(
                set_attribute(Base(), "scale", nn.Parameter(torch.ones(1))), "scale", nn.Identity()
            ),
            "its class is generated",
        ),
    ],
)
def test_unconvertible_module_raises(build, cause):
    model = nn.Sequential(Base(), nn.ReLU(), build())
    message = rf"cannot convert model\.2\S* \(\w+\): .*{cause}"
    assert_raises_without_mutation(model, ValueError, message, functional=True)
