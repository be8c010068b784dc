"""A network trains on the kernels as it does on the fallback."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import talu_cuda
from talu_cuda import BatchNormTaLU2d, TaLU

STEPS = 300


def train_cnn(device):
    """The losses and the alphas of a small CNN that learns to tell noisy patterns apart."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 6, 3, bias=False),
        BatchNormTaLU2d(6),
        nn.Conv2d(6, 4, 3),
        TaLU(4),
        nn.Flatten(),
        nn.Linear(16, 12),
        TaLU(),
        nn.Linear(12, 5),
    ).to(device)
    labels = torch.randint(5, (STEPS, 32))
    images = torch.randn(5, 2, 6, 6)[labels] + 1.5 * torch.randn(STEPS, 32, 2, 6, 6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses = []
    for batch, batch_labels in zip(images.to(device), labels.to(device), strict=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch), batch_labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    alphas = [layer.alpha.detach() for layer in model.modules() if isinstance(layer, TaLU)]
    return torch.stack(losses), torch.cat(alphas)


@pytest.mark.usefixtures("native")
def test_the_loss_curves_agree(device, request):
    assert talu_cuda.backend(device) == "native"
    losses, alphas = train_cnn(device)
    request.getfixturevalue("fallback")
    assert talu_cuda.backend(device) == "reference"
    expected_losses, expected_alphas = train_cnn(device)

    assert losses[-20:].mean() < losses[:20].mean() / 4
    assert (alphas - 1).abs().max() > 0.1
    # Rounding moves the curves: the derivative jumps at 0, and a value can round across it.
    torch.testing.assert_close(losses, expected_losses, rtol=0, atol=2e-3)
    torch.testing.assert_close(alphas, expected_alphas, rtol=0, atol=2e-3)
