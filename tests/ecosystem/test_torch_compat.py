"""Each private PyTorch API still behaves as expected. CI runs this on every supported torch."""

import functools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as global_hooks
from torch.nn.utils import parametrize

from talu_cuda import TaLU, _torch_compat
from talu_cuda._ops.builtin_layers import get_alpha_for_input, make_batch_norm


def ignore_hook_call(*_):
    return None


def test_transforms_are_detected():
    seen = []

    def probe(x):
        seen.append(_torch_compat.is_transformed())
        return x.sum()

    x = torch.ones(2)
    probe(x)
    torch.func.vmap(probe)(x)
    torch.func.grad(probe)(x)
    with forward_ad.dual_level():
        probe(x)
    probe(x)
    assert seen == [False, True, True, True, False]


def test_dynamo_calls_a_constant_function_once_and_does_not_trace_it():
    calls = []

    @_torch_compat.constant_under_compile
    def untraceable():
        calls.append(torch.compiler.is_dynamo_compiling())
        return 3

    compiled = torch.compile(lambda x: x * untraceable(), backend="eager", fullgraph=True)
    assert [compiled(torch.ones(())).item() for _ in range(2)] == [3, 3]
    assert calls == [False]


def test_export_is_distinguished_from_compile():
    class Probe(nn.Module):
        def forward(self, x):
            return x + _torch_compat.is_exporting()

    x = torch.zeros(())
    compiled = torch.compile(Probe(), backend="eager", fullgraph=True)
    exported = torch.export.export(Probe(), (x,)).module()
    assert [probe(x).item() for probe in (Probe(), compiled, exported)] == [0, 0, 1]


def test_copy_without_version_bump():
    tensor = torch.zeros(2).add_(1)
    _torch_compat.copy_without_version_bump(tensor, torch.full((2,), 3.0))
    assert (tensor.tolist(), _torch_compat.get_version(tensor)) == ([3, 3], 1)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_the_memory_format_of_a_slice(memory_format):
    tensor = torch.empty(2, 3, 4, 6, memory_format=memory_format)
    assert _torch_compat.suggest_memory_format(tensor[..., ::2]) == memory_format


def test_replacing_jagged_values_preserves_the_structure():
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    jagged = jagged.transpose(1, 2)
    doubled = _torch_compat.replace_jagged_values(jagged, 2 * jagged.values())
    assert _torch_compat.get_ragged_dim(doubled) == 2
    assert (doubled + jagged).values().unique().tolist() == [3]


@pytest.mark.parametrize("module_type", [nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm, TaLU])
def test_a_patched_class_is_detected(module_type, monkeypatch):
    assert not _torch_compat.is_forward_patched(module_type)
    wrapper = functools.wraps(module_type.forward)(lambda self, input: input)
    for forward in (wrapper, functools.partialmethod(wrapper), print):
        monkeypatch.setattr(module_type, "forward", forward)
        assert _torch_compat.is_forward_patched(module_type)


def test_view_base():
    base = torch.ones(4)
    assert _torch_compat.get_view_base(base) is base
    assert _torch_compat.get_view_base(base[1:][1:]) is base


@pytest.mark.parametrize("is_global", [False, True], ids=["own", "global"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_detected(kind, is_global, monkeypatch):
    # Registering a global backward hook sets this permanently.
    monkeypatch.setattr(global_hooks, "_global_is_full_backward_hook", None)
    module = nn.Identity()
    owner, prefix = (global_hooks, "register_module") if is_global else (module, "register")
    with getattr(owner, f"{prefix}_{kind}_hook")(ignore_hook_call):
        assert not _torch_compat.has_no_hooks(module)
        tables = [
            table
            for table in _torch_compat.get_call_hooks(module).values()
            if isinstance(table, dict)
        ]
        assert any(ignore_hook_call in table.values() for table in tables) != is_global
    assert _torch_compat.has_no_hooks(module)


def test_a_replaced_or_compiled_forward_is_detected():
    replaced, compiled = nn.Identity(), nn.Identity()
    replaced.forward = ignore_hook_call
    compiled.compile(backend="eager")
    assert _torch_compat.get_override_reason(replaced)
    assert not _torch_compat.has_no_hooks(compiled)


@pytest.mark.parametrize("parametrized", [False, True])
@pytest.mark.parametrize("trainable", [False, True])
def test_the_fast_accessors_agree_with_getattr(trainable, parametrized):
    act, bn = TaLU(trainable=trainable), nn.BatchNorm1d(2)
    if parametrized:
        parametrize.register_parametrization(act, "alpha", nn.Identity())
        parametrize.register_parametrization(bn, "weight", nn.Identity())
    state = (bn.weight, bn.bias, bn.running_mean, bn.running_var, bn.num_batches_tracked)
    norm = make_batch_norm(bn)
    actual = (norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked)
    assert list(map(id, actual)) == list(map(id, state))
    assert get_alpha_for_input(act, torch.ones(2)) is act.alpha
    assert _torch_compat.get_children(nn.Sequential(bn, act)) == {"0": bn, "1": act}


def test_an_option_may_be_a_buffer():
    bn = nn.BatchNorm1d(2)
    del bn.momentum
    bn.register_buffer("momentum", torch.tensor(0.3))
    assert make_batch_norm(bn).momentum is bn.momentum


def test_aliases_are_detected_by_storage():
    base = torch.ones(4)
    assert _torch_compat.is_alias(base[:1], base.data[2:])
    assert not _torch_compat.is_alias(base, base.clone())
