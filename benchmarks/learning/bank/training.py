"""Full-batch gradient descent on many one-hidden-layer networks at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import talu_cuda

from ..graphs import capture_cuda_graph
from .dataset import Clients

TRAINING_FRACTION = 0.8
# Rows are multiplied in blocks. As one product, a weight gradient is a tiny matrix with a very
# long sum, which gives a GPU too little to do in parallel.
BLOCK_ROWS = 256

# Each takes the hidden layer and its units' alphas.
ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "tanh": lambda hidden, _: hidden.tanh(),
    "sigmoid": lambda hidden, _: hidden.sigmoid(),
    "TaLU": talu_cuda.talu,
    "ReLU": lambda hidden, _: hidden.relu(),
}


class Network(NamedTuple):
    hidden_size: int
    learning_rate: float
    seed: int


class Rows(NamedTuple):
    inputs: Tensor
    labels: Tensor


def split_rows(clients: Clients, split: str) -> tuple[Rows, Rows]:
    """Training and test rows, min-max scaled by the training rows. The shuffle is fixed."""
    count = len(clients.subscribed)
    order = np.random.RandomState(0).permutation(count) if split == "shuffled" else np.arange(count)
    split_index = max(1, int(TRAINING_FRACTION * count))
    inputs = clients.inputs.to_numpy()[order]
    low, extent = inputs[:split_index].min(axis=0), np.ptp(inputs[:split_index], axis=0)
    scaled = torch.tensor((inputs - low) / np.where(extent > 0, extent, 1), dtype=torch.float32)
    labels = torch.tensor(clients.subscribed[order], dtype=torch.float32)
    train = Rows(scaled[:split_index], labels[:split_index])
    return train, Rows(scaled[split_index:], labels[split_index:])


def make_initial_weights(network: Network, input_count: int) -> tuple[Tensor, Tensor]:
    """Glorot-uniform weights of the hidden and the output layer."""
    generator, size = torch.Generator().manual_seed(network.seed), network.hidden_size
    initialize = partial(torch.nn.init.xavier_uniform_, generator=generator)
    return initialize(torch.empty(size, input_count)), initialize(torch.empty(1, size))


class _Ensemble:
    """The networks' hidden units concatenated, under a block-diagonal output layer."""

    def __init__(
        self, networks: Sequence[Network], activation: str, input_count: int, device: torch.device
    ) -> None:
        hidden, output = zip(*(make_initial_weights(n, input_count) for n in networks), strict=True)
        self.activation = ACTIVATIONS[activation]
        self.block_mask = torch.block_diag(*map(torch.ones_like, output)).to(device)
        self.hidden = F.pad(torch.cat(hidden), (0, 1)).to(device)  # The last column is the bias.
        self.output = torch.block_diag(*output).to(device)
        self.bias = torch.zeros(len(networks), 1, device=device)
        self.alpha = torch.ones(len(networks), 1, device=device)
        rates = torch.tensor([[network.learning_rate] for network in networks], device=device)
        # By parameter. A learning rate of 0 keeps the output layer block-diagonal.
        self.learning_rates = {
            self.hidden: self._expand_to_units(rates)[:, None],
            self.output: rates * self.block_mask,
            self.bias: rates,
        }
        if activation == "TaLU":
            self.learning_rates[self.alpha] = rates
        for parameter in self.learning_rates:
            parameter.requires_grad_()

    def _expand_to_units(self, per_network: Tensor) -> Tensor:
        return (per_network * self.block_mask).sum(0)

    def compute_logits(self, blocks: Tensor) -> Tensor:
        """From [blocks, inputs + 1, rows] to [blocks, networks, rows]."""
        hidden = torch.bmm(self.hidden.expand(len(blocks), -1, -1), blocks)
        active = self.activation(hidden, self._expand_to_units(self.alpha))
        return torch.bmm(self.output.expand(len(blocks), -1, -1), active) + self.bias

    def run_step(self, blocks: Tensor, labels: Tensor, weights: Tensor) -> None:
        logits = self.compute_logits(blocks)
        error = (logits.detach().sigmoid() - labels) * weights  # Cross-entropy's gradient.
        parameters = list(self.learning_rates)
        gradients = torch.autograd.grad(logits, parameters, error)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.addcmul_(gradient, self.learning_rates[parameter], value=-1)


def train_networks(
    networks: Sequence[Network],
    activation: str,
    train: Rows,
    test: Rows,
    *,
    steps: int,
    device: torch.device,
    graphs: bool = True,
    on_step: Callable[[int], None] = lambda _: None,
) -> list[tuple[Tensor, float]]:
    """Each network's logits on `test`, and its alpha. `on_step` receives the group size."""

    def split_into_blocks(rows: Tensor) -> Tensor:
        padded = F.pad(rows, (0, 0, 0, -len(rows) % BLOCK_ROWS))
        return padded.unflatten(0, (-1, BLOCK_ROWS)).mT.contiguous().to(device)

    blocks, test_blocks = (
        split_into_blocks(F.pad(rows.inputs, (0, 1), value=1)) for rows in (train, test)
    )
    labels = split_into_blocks(train.labels[:, None])
    weights = split_into_blocks(torch.full((len(train.labels), 1), 1 / len(train.labels)))
    ensemble = _Ensemble(networks, activation, train.inputs.shape[1], device)
    run_step = partial(ensemble.run_step, blocks, labels, weights)
    with capture_cuda_graph(run_step, enabled=graphs and device.type == "cuda") as replay:
        for _ in range(steps):
            replay()
            on_step(len(networks))
    with torch.no_grad():
        logits = ensemble.compute_logits(test_blocks).transpose(0, 1).flatten(1).cpu()
    logits = logits[:, : len(test.labels)]
    if len(networks) > 1 and not logits.isfinite().all():
        # 0 times infinity is NaN, so a network that diverges corrupts the others.
        retrain = partial(train_networks, steps=steps, device=device, graphs=graphs)
        return [retrain([network], activation, train, test)[0] for network in networks]
    return list(zip(logits, ensemble.alpha.flatten().tolist(), strict=True))
