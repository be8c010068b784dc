"""The training loop of `train` and `paper`: SGD on resident data, one host read per epoch."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import talu_cuda

from .graphs import capture_cuda_graph
from .images import Images, Split
from .networks import NETWORKS
from .ranks import Ranks
from .settings import ACTIVATIONS, PIXEL_SCALES, Settings

MOMENTUM = 0.9
SINGLE_PROCESS = Ranks()


class Epoch(NamedTuple):
    """Accuracies are percentages. The training figures are running means, as Keras prints them."""

    train_loss: float
    train_accuracy: float
    test_loss: float
    test_accuracy: float
    seconds: float

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.train_loss + self.test_loss)


def build_model(settings: Settings, images: Images) -> nn.Module:
    """A seed gives the same weights on every device and with every activation."""
    height, width, channels = images.train.pixels.shape[1:]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        model = NETWORKS[settings.network](
            ACTIVATIONS[settings.activation],
            input_shape=(channels, height, width),
            batch_norm=settings.batch_norm,
            dense_norm=settings.dense_norm,
            weight_init=settings.weight_init,
        )
    model.to(images.train.pixels.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return talu_cuda.fuse(model) if settings.activation == "TaLU" else model


def get_alphas(model: nn.Module) -> list[float]:
    return [layer.alpha.item() for layer in model.modules() if isinstance(layer, talu_cuda.TaLU)]


def get_batch_sizes(image_count: int, batch_size: int, world_size: int = 1) -> list[int]:
    """One epoch's batches. A remainder too small for each rank's BatchNorm joins the last."""
    full_count, remainder = divmod(image_count, batch_size)
    if full_count and remainder < 2 * world_size:
        return [batch_size] * (full_count - 1) + [batch_size + remainder]
    return [batch_size] * full_count + [remainder]


def train_model(
    model: nn.Module,
    settings: Settings,
    images: Images,
    *,
    graphs: bool = True,
    ranks: Ranks = SINGLE_PROCESS,
    on_step: Callable[[], None] = lambda: None,
    on_epoch: Callable[[Epoch], None] = lambda _: None,
) -> list[Epoch]:
    """Trains `model` until the last epoch, or the end of the first with a non-finite loss.

    Several `ranks`, inside their process group, split every batch among them.
    """
    device = images.train.labels.device
    image_count, test_count = len(images.train.labels), len(images.test.labels)
    use_graph = graphs and device.type == "cuda" and ranks.world_size == 1
    network = DistributedDataParallel(model) if ranks.world_size > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), settings.learning_rate, MOMENTUM, fused=True)
    generator = torch.Generator().manual_seed(settings.seed)
    local_slice = slice(ranks.rank, None, ranks.world_size)
    # Summed loss and correct predictions, in training and then in testing.
    totals = torch.zeros(2, 2, dtype=torch.float64, device=device)

    def run_step(batch: Tensor) -> None:
        optimizer.zero_grad()
        loss = _compute_loss(network, settings, images.train, batch[local_slice], totals[0])
        (loss * (ranks.world_size / len(batch))).backward()  # DDP divides by the number of ranks.
        optimizer.step()

    history: list[Epoch] = []
    batch_sizes = get_batch_sizes(image_count, settings.batch_size, ranks.world_size)
    full_batch = torch.empty(settings.batch_size, dtype=torch.int64, device=device)
    with (
        _override_flag(torch.backends.cudnn, "allow_tf32", settings.precision == "tf32"),
        _override_flag(torch.backends.cuda.matmul, "allow_tf32", settings.precision == "tf32"),
        capture_cuda_graph(lambda: run_step(full_batch), enabled=use_graph) as replay,
    ):
        for _ in range(settings.epochs):
            start = time.perf_counter()
            totals.zero_()
            model.train()
            order = torch.randperm(image_count, generator=generator).to(device)
            for batch in order.split(batch_sizes):
                if len(batch) == settings.batch_size:
                    full_batch.copy_(batch)
                    # cuDNN autotunes once per shape, which is worthwhile only for this one.
                    with _override_flag(torch.backends.cudnn, "benchmark", True):
                        replay()
                else:
                    run_step(batch)
                on_step()
            _evaluate_model(model, settings, images.test, ranks, totals[1])
            if ranks.world_size > 1:
                dist.all_reduce(totals)
            (train_loss, train_correct), (test_loss, test_correct) = totals.tolist()
            train_means = train_loss / image_count, 100 * train_correct / image_count
            test_means = test_loss / test_count, 100 * test_correct / test_count
            history.append(Epoch(*train_means, *test_means, time.perf_counter() - start))
            on_epoch(history[-1])
            if history[-1].diverged:
                break
    return history


def _compute_loss(
    model: nn.Module, settings: Settings, split: Split, batch: Tensor, totals: Tensor
) -> Tensor:
    """The summed loss of a batch. Adds it, and the number of correct predictions, to `totals`."""
    pixels = split.pixels.index_select(0, batch).permute(0, 3, 1, 2)  # Channels-last.
    labels = split.labels.index_select(0, batch)
    # Autocast's cache of cast weights must not outlive a graph capture.
    with torch.autocast(
        batch.device.type, torch.bfloat16, settings.precision == "bf16", cache_enabled=False
    ):
        logits = model(pixels * PIXEL_SCALES[settings.pixels])
    loss = F.cross_entropy(logits.float(), labels, reduction="sum")
    totals[0].add_(loss.detach())
    totals[1].add_((logits.argmax(1) == labels).sum())
    return loss


@torch.no_grad()
def _evaluate_model(
    model: nn.Module, settings: Settings, split: Split, ranks: Ranks, totals: Tensor
) -> None:
    if ranks.world_size > 1:
        for statistic in model.buffers():
            dist.broadcast(statistic, 0)  # So that all ranks test one model.
    model.eval()
    indices = torch.arange(len(split.labels), device=split.labels.device)
    for batch in indices.split(settings.batch_size)[ranks.rank :: ranks.world_size]:
        _compute_loss(model, settings, split, batch, totals)


@contextmanager
def _override_flag(flags: object, name: str, value: bool) -> Iterator[None]:
    previous = getattr(flags, name)
    setattr(flags, name, value)
    try:
        yield
    finally:
        setattr(flags, name, previous)
