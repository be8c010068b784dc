"""Building without memory, loading, averaging and reparametrizing."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel, update_bn

from talu_cuda import BatchNormTaLU2d, convert

from .models import assert_close, compute_talu, make_images, make_oracle, run_training_step


def test_a_meta_model_runs_and_takes_a_state_dict_by_assignment(model, build):
    with torch.device("meta"):
        empty = build()
    assert all(tensor.is_meta for tensor in empty.state_dict().values())
    assert empty(make_images(empty)).shape == (4, 2)

    oracle, x = make_oracle(model), make_images(model)
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_close(run_training_step(empty, x), run_training_step(oracle, x))


@pytest.mark.parametrize("trainable", [True, False])
def test_to_empty_then_reset_parameters(device, trainable):
    settings = {"num_parameters": 3, "init": 0.25, "trainable": trainable}
    block = BatchNormTaLU2d(3, device="meta", **settings).to_empty(device=device)
    for tensor in block.state_dict().values():
        tensor.fill_(7)
    block.reset_parameters()
    assert_close(block.state_dict(), BatchNormTaLU2d(3, device=device, **settings).state_dict())
    assert block.act.alpha.requires_grad == trainable


@pytest.mark.usefixtures("backend")
def test_averaged_model_and_update_bn(model):
    oracle = make_oracle(model)
    averaged = AveragedModel(model)
    for shift in (-0.2, 0.4):  # either side of the first weights, which `oracle` has
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += shift
        averaged.update_parameters(model)
    batches = [make_images(model) + offset for offset in range(3)]
    update_bn(batches, averaged)
    update_bn(batches, oracle)
    assert_close(averaged.module.state_dict(), oracle.state_dict())
    assert_close(averaged.eval()(batches[0]), oracle.eval()(batches[0]))


def test_parametrized_and_pruned_tensors_are_read_afresh(device):
    block = BatchNormTaLU2d(3, num_parameters=3, device=device, dtype=torch.float64)
    oracle, x = make_oracle(block), make_images(block)
    for network in (block, oracle):
        prune.custom_from_mask(network.bn, "weight", x.new_tensor([1, 0, 1]))
        parametrize.register_parametrization(network.act, "alpha", nn.Sigmoid())
    assert_close(run_training_step(block, x), run_training_step(oracle, x))


@pytest.mark.filterwarnings("ignore:.*(quantiz|qint8).*")
def test_dynamic_quantization_keeps_talu_in_floating_point():
    model, x = convert(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), init=0.5), torch.randn(4, 8)
    quantized = torch.ao.quantization.quantize_dynamic(model.eval())
    assert quantized[0].weight().dtype == torch.qint8
    assert_close(quantized(x), compute_talu(quantized[0](x), 0.5), torch.float32)
