"""Which runs the options select, in order of priority."""

from argparse import Namespace
from itertools import product

from ..settings import Settings
from . import published

MAIN_ACTIVATIONS = ("TaLU", "ReLU", "ELU")
MAIN_SEED_COUNT = 3


def select_runs(options: Namespace, precision: str) -> list[Settings]:
    """The runs, whose `data` is still to be filled in."""
    learning_rates = list(options.rates) if "tables" in options.parts else []
    learning_rates += [published.CURVE_LEARNING_RATE] if "curves" in options.parts else []
    norms = [
        {"batch_norm": position, "dense_norm": layers == "all"}
        for position, layers in product(options.norm_side, options.norm_layers)
        if "with" in options.batch_norm
    ]
    norms += [{"batch_norm": None, "dense_norm": False}] if "without" in options.batch_norm else []
    axes = {
        "dataset": options.datasets,
        "network": options.networks,
        "pixels": options.pixels,
        "weight_init": options.weights,
        "seed": range(options.seeds),
        "activation": options.activations,
    }
    runs = []
    for learning_rate, norm, values in product(learning_rates, norms, product(*axes.values())):
        is_curve = learning_rate == published.CURVE_LEARNING_RATE
        run = Settings(
            learning_rate=learning_rate,
            epochs=options.epochs or (published.CURVE_EPOCHS if is_curve else published.EPOCHS),
            batch_size=options.batch_size,
            limit=options.limit,
            precision=precision,
            **norm,
            **dict(zip(axes, values, strict=True)),
        )
        # Figures 3 and 4 show one network and data set, and do not mention BatchNorm.
        if not is_curve or (published.get_table_number(run) == 3 and not run.batch_norm):
            runs.append(run)
    return sorted(dict.fromkeys(runs), key=_get_priority)


def _get_priority(run: Settings) -> tuple[float, ...]:
    """The paper's main claim with error bars; then everything else, one seed at a time."""
    table, is_main = published.get_table_number(run), run.activation in MAIN_ACTIVATIONS
    is_curve = run.learning_rate == published.CURVE_LEARNING_RATE
    if is_main and table == 3 and run.batch_norm and run.seed < MAIN_SEED_COUNT:
        return (0, run.learning_rate, run.seed)
    return (1, run.seed, is_curve, not is_main, table, not run.batch_norm, run.learning_rate)
