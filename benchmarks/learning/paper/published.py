"""The figures that the TaLU paper (arXiv 2305.04402) prints in its Tables 3 to 6."""

from typing import NamedTuple

from ..settings import Settings

EPOCHS = 25
LEARNING_RATES = (0.01, 0.1)
CURVE_EPOCHS = 50
CURVE_LEARNING_RATE = 0.001
TABLE_NUMBERS = {
    ("cifar10", "simple"): 3,
    ("mnist", "simple"): 4,
    ("cifar10", "residual"): 5,
    ("mnist", "residual"): 6,
}
TABLE_TITLES = {
    number: f"{network} CNN on {'MNIST' if dataset == 'mnist' else 'CIFAR-10'}"
    for (dataset, network), number in TABLE_NUMBERS.items()
}


class Cell(NamedTuple):
    train: float | None  # None where the paper has "Exploding".
    test: float


# Training and test accuracy at each of LEARNING_RATES.
_TABLES: dict[int, dict[str, list[tuple[float | None, float]]]] = {
    3: {
        "TaLU": [(85.14, 69.61), (None, 10.00)],
        "ReLU": [(75.99, 66.86), (9.89, 10.00)],
        "SELU": [(83.99, 69.29), (None, 10.00)],
        "GELU": [(78.29, 64.84), (None, 10.00)],
        "ELU": [(83.13, 69.13), (None, 10.00)],
        "Swish": [(77.00, 63.35), (99.76, 74.02)],
        "LeakyReLU": [(77.55, 68.49), (None, 10.00)],
        "Softplus": [(68.89, 60.60), (None, 10.00)],
        "Softsign": [(64.44, 63.22), (100.00, 76.61)],
        "TaLU+BN": [(100.00, 72.62), (100.00, 80.80)],
        "ReLU+BN": [(100.00, 70.38), (100.00, 80.00)],
        "SELU+BN": [(100.00, 72.11), (100.00, 81.13)],
        "GELU+BN": [(100.00, 69.65), (100.00, 79.89)],
        "ELU+BN": [(100.00, 71.96), (100.00, 80.06)],
        "Swish+BN": [(100.00, 70.80), (100.00, 80.24)],
        "LeakyReLU+BN": [(100.00, 72.02), (100.00, 80.67)],
        "Softplus+BN": [(100.00, 72.56), (100.00, 79.69)],
        "Softsign+BN": [(100.00, 67.53), (97.88, 74.28)],
    },
    4: {
        "TaLU": [(100.00, 99.31), (None, 9.80)],
        "ReLU": [(100.00, 99.16), (None, 9.80)],
        "SELU": [(None, 9.80), (None, 9.80)],
        "GELU": [(100.00, 99.05), (None, 9.80)],
        "ELU": [(100.00, 99.23), (None, 9.80)],
        "Swish": [(100.00, 99.18), (None, 9.80)],
        "LeakyReLU": [(100.00, 99.08), (None, 9.80)],
        "Softplus": [(99.86, 98.95), (None, 9.80)],
        "Softsign": [(99.49, 99.17), (100.00, 99.32)],
        "TaLU+BN": [(100.00, 99.23), (100.00, 99.39)],
        "ReLU+BN": [(100.00, 99.10), (100.00, 99.45)],
        "SELU+BN": [(100.00, 99.06), (100.00, 99.42)],
        "GELU+BN": [(100.00, 99.01), (100.00, 99.29)],
        "ELU+BN": [(100.00, 99.09), (100.00, 99.47)],
        "Swish+BN": [(100.00, 99.12), (100.00, 99.45)],
        "LeakyReLU+BN": [(100.00, 99.08), (100.00, 99.33)],
        "Softplus+BN": [(100.00, 99.21), (100.00, 99.42)],
        "Softsign+BN": [(100.00, 98.92), (100.00, 99.23)],
    },
    5: {
        "TaLU": [(None, 10.00), (None, 10.00)],
        "ReLU": [(91.692, 60.06), (None, 10.00)],
        "SELU": [(None, 10.00), (None, 10.00)],
        "GELU": [(100.00, 62.16), (None, 10.00)],
        "ELU": [(None, 10.00), (None, 10.00)],
        "Swish": [(100.00, 60.88), (None, 10.00)],
        "LeakyReLU": [(None, 10.00), (None, 10.00)],
        "Softplus": [(46.904, 44.89), (None, 10.00)],
        "Softsign": [(97.394, 64.35), (10.002, 9.99)],
        "TaLU+BN": [(100.00, 67.86), (None, 10.00)],
        "ReLU+BN": [(100.00, 68.67), (None, 10.00)],
        "SELU+BN": [(100.00, 64.80), (None, 10.00)],
        "GELU+BN": [(100.00, 68.47), (None, 10.00)],
        "ELU+BN": [(100.00, 66.66), (None, 10.00)],
        "Swish+BN": [(100.00, 67.31), (None, 10.00)],
        "LeakyReLU+BN": [(100.00, 69.89), (None, 10.00)],
        "Softplus+BN": [(99.994, 62.80), (None, 10.00)],
        "Softsign+BN": [(100.00, 65.69), (99.97, 63.16)],
    },
    6: {
        "TaLU": [(100.00, 98.95), (None, 9.80)],
        "ReLU": [(100.00, 99.05), (100.00, 97.76)],
        "SELU": [(None, 9.80), (None, 9.80)],
        "GELU": [(100.00, 99.07), (None, 9.80)],
        "ELU": [(100.00, 99.14), (None, 9.80)],
        "Swish": [(100.00, 98.88), (None, 9.80)],
        "LeakyReLU": [(99.988, 98.96), (None, 9.80)],
        "Softplus": [(11.237, 11.35), (None, 9.80)],
        "Softsign": [(99.725, 98.78), (99.987, 98.98)],
        "TaLU+BN": [(100.00, 99.15), (11.237, 11.35)],
        "ReLU+BN": [(100.00, 99.11), (None, 9.80)],
        "SELU+BN": [(99.993, 99.07), (None, 9.80)],
        "GELU+BN": [(100.00, 99.04), (11.237, 11.35)],
        "ELU+BN": [(100.00, 99.09), (None, 9.80)],
        "Swish+BN": [(100.00, 99.11), (None, 9.80)],
        "LeakyReLU+BN": [(100.00, 99.11), (None, 9.80)],
        "Softplus+BN": [(99.997, 99.07), (None, 9.80)],
        "Softsign+BN": [(99.980, 99.00), (99.997, 99.17)],
    },
}
METHODS = tuple(_TABLES[3])


def get_cell(table: int, method: str, learning_rate: float) -> Cell:
    return Cell(*_TABLES[table][method][LEARNING_RATES.index(learning_rate)])


def get_table_number(settings: Settings) -> int:
    return TABLE_NUMBERS[settings.dataset, settings.network]
