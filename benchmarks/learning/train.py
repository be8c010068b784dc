"""`python -m benchmarks train`: the paper's simple CNN, trained with TaLU."""

import itertools
from argparse import ArgumentParser, Namespace

from .. import UserError
from ..machine import format_environment, get_environment
from ..options import make_integer_parser, parse_count, parse_positive_float
from .arguments import add_device_arguments, add_image_arguments, choose_precision
from .display import create_progress_bar
from .images import READERS, load_images
from .loop import Epoch, build_model, get_alphas, get_batch_sizes, train_model
from .ranks import join_ranks, open_process_group
from .settings import Settings


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--dataset", choices=READERS, default="mnist")
    add("--batch-norm", action="store_true", help="BatchNorm before each TaLU, as one fused block")
    add("--epochs", type=parse_count, default=3)
    add("--rate", type=parse_positive_float, default=0.02, help="learning rate")
    add("--seed", type=make_integer_parser(0), default=0)
    add_image_arguments(parser, batch_size=128)
    add_device_arguments(parser)


def run_command(options: Namespace) -> None:
    device = options.device
    settings = Settings(
        dataset=options.dataset,
        batch_norm="before" if options.batch_norm else None,
        precision=choose_precision(options.precision, device),
        learning_rate=options.rate,
        batch_size=options.batch_size,
        epochs=options.epochs,
        seed=options.seed,
    )
    images = load_images(options.dataset, options.data, device, options.limit)
    ranks = join_ranks()
    batches = get_batch_sizes(len(images.train.labels), settings.batch_size, ranks.world_size)
    if min(batches) < 2 * ranks.world_size:
        raise UserError(
            f"a batch of {min(batches)} cannot give {ranks.world_size} ranks 2 images each; "
            "raise --batch-size and --limit"
        )

    machine = format_environment(get_environment(device))
    model = build_model(settings, images)
    with (
        open_process_group(ranks, device),
        create_progress_bar(visible=ranks.rank == 0) as progress,
    ):
        progress.console.quiet = ranks.rank > 0
        log, epoch_numbers = progress.console.print, itertools.count(1)
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        log(f"{settings.method} on {settings.dataset}, {parameter_count:,} parameters")
        log(f"{machine}, precision {settings.precision}, ranks {ranks.world_size}")
        task = progress.add_task("Training", total=settings.epochs * len(batches))
        last = train_model(
            model,
            settings,
            images,
            graphs=options.graphs,
            ranks=ranks,
            on_step=lambda: progress.advance(task),
            on_epoch=lambda epoch: log(_format_epoch(next(epoch_numbers), epoch)),
        )[-1]
        if last.diverged:
            raise UserError("the loss diverged; lower --rate")
        log(f"Test accuracy: {last.test_accuracy:.2f}%")
        log(f"Learned alphas: {' '.join(f'{alpha:.4f}' for alpha in get_alphas(model))}")


def _format_epoch(number: int, epoch: Epoch) -> str:
    return (
        f"Epoch {number}: loss {epoch.train_loss:.4f}, train {epoch.train_accuracy:.2f}%, "
        f"test {epoch.test_accuracy:.2f}%, {epoch.seconds:.1f} s"
    )
