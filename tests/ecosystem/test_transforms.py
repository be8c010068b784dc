"""torch.func, forward-mode AD and batched gradients."""

import copy

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian

from talu_cuda import talu

from .models import assert_close, compute_talu, make_images, make_oracle, randomize_parameters


def make_loss_function(model):
    return lambda x: model(x).square().sum()


def compute_dual_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def compute_per_sample_gradients(model, x):
    def compute_loss(parameters, sample):
        return func.functional_call(model, parameters, sample[None]).square().sum()

    return func.vmap(func.grad(compute_loss), (None, 0))(dict(model.named_parameters()), x)


def compute_parameter_tangent(model, x):
    parameters = {name: p.detach() for name, p in model.named_parameters()}
    tangents = {name: p.cos() for name, p in parameters.items()}
    return func.jvp(lambda p: func.functional_call(model, p, x), (parameters,), (tangents,))


TRANSFORMS = {
    "vmap": lambda model, x: func.vmap(model)(torch.stack([x, -x])),
    "grad": lambda model, x: func.grad(make_loss_function(model))(x),
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),)),
    "hessian": lambda model, x: func.hessian(make_loss_function(model))(x),
    "per-sample gradients": compute_per_sample_gradients,
    "jvp of parameters": compute_parameter_tangent,
    "forward AD": compute_dual_tangent,
    "batched gradients": lambda model, x: jacobian(model, x, vectorize=True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(model, name):
    x = make_images(model.eval(), 2, 2)
    assert_close(TRANSFORMS[name](model, x), TRANSFORMS[name](make_oracle(model), x))


@pytest.mark.parametrize("name", ["vmap", "grad", "jvp", "forward AD", "batched gradients"])
def test_transform_through_batch_statistics(model, name):
    func.replace_all_batch_norm_modules_(model)
    x = make_images(model, 2, 2)
    assert_close(TRANSFORMS[name](model, x), TRANSFORMS[name](make_oracle(model), x))


def test_vmap_over_the_backward_of_an_ordinary_forward(model):
    def compute_rows(network):
        inputs = x.clone().requires_grad_()
        output = network(inputs)
        return func.vmap(lambda v: torch.autograd.grad(output, inputs, v))(cotangents)

    x = make_images(model)
    cotangents = torch.randn(3, len(x), 2).to(x)
    assert_close(compute_rows(model), compute_rows(make_oracle(model)))


def test_forward_ad_leaves_no_tangent_in_the_running_statistics(model):
    oracle, x = make_oracle(model), make_images(model)
    assert_close(compute_dual_tangent(model, x), compute_dual_tangent(oracle, x))
    assert_close(model.state_dict(), oracle.state_dict())


@pytest.mark.parametrize("training", [True, False])
def test_ensemble(model, training):
    members = [randomize_parameters(copy.deepcopy(model)).train(training) for _ in range(3)]
    oracle = [make_oracle(member) for member in members]
    parameters, buffers = func.stack_module_state(members)
    meta_model = copy.deepcopy(members[0]).to("meta")
    x = make_images(model)
    outputs = func.vmap(lambda *state: func.functional_call(meta_model, state, x))(
        parameters, buffers
    )
    assert_close(outputs, torch.stack([member(x) for member in oracle]))
    assert_close(buffers, func.stack_module_state(oracle)[1])


def test_vmap_over_alpha_alone(device):
    x = torch.randn(5, dtype=torch.float64, device=device)
    alphas = [-1.0, 0.0, 2.0]
    outputs = func.vmap(lambda alpha: talu(x, alpha))(x.new_tensor(alphas))
    assert_close(outputs, torch.stack([compute_talu(x, alpha) for alpha in alphas]))


def test_transforms_keep_the_gradient_accurate_at_large_negative_inputs(device):
    x = torch.tensor([-5.0, -20.0, -40.0], device=device)
    expected = x.double().cosh() ** -2
    for gradient in (func.vmap(func.grad(talu))(x), func.jvp(talu, (x,), (torch.ones_like(x),))[1]):
        torch.testing.assert_close(gradient.double(), expected, rtol=1e-5, atol=0)
