"""The UCI Bank Marketing files, as published or as a spreadsheet saves them."""

import csv
import io
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ... import UserError

_CLIENT = ["age", "job", "marital", "education", "default"]
_CAMPAIGN = ["duration", "campaign", "pdays", "previous", "poutcome"]
_ECONOMY = ["emp.var.rate", "cons.price.idx", "cons.conf.idx", "euribor3m", "nr.employed"]
# The inputs of bank-additional*.csv, and of bank.csv and bank-full.csv.
SCHEMAS = (
    [*_CLIENT, "housing", "loan", "contact", "month", "day_of_week", *_CAMPAIGN, *_ECONOMY],
    [*_CLIENT, "balance", "housing", "loan", "contact", "day", "month", *_CAMPAIGN],
)
LABEL = "y"
_HEADER_LINE = re.compile(r"^(?=.*\bmarital\b)(?=.*\beducation\b)", re.IGNORECASE | re.MULTILINE)
_ANSWERS = "no unknown yes"
# Every value that the published files have. Any other column is a number.
CATEGORIES = {
    "job": "admin. blue-collar entrepreneur housemaid management retired self-employed services "
    "student technician unemployed unknown",
    "marital": "divorced married single unknown",
    "education": "basic.4y basic.6y basic.9y high.school illiterate primary professional.course "
    "secondary tertiary university.degree unknown",
    "default": _ANSWERS,
    "housing": _ANSWERS,
    "loan": _ANSWERS,
    "contact": "cellular telephone unknown",
    "month": "jan feb mar apr may jun jul aug sep oct nov dec",
    "day_of_week": "mon tue wed thu fri",
    "poutcome": "failure nonexistent other success unknown",
    LABEL: "no yes",
}
PAPER_FILE = "bank-additional-full.csv"
PUBLISHED_FILES = {
    "30c290b8": PAPER_FILE,
    "d45a1d92": "bank-additional.csv",
    "ffbc052f": "bank-full.csv",
    "a5878dac": "bank.csv",
}


@dataclass(frozen=True)
class Clients:
    inputs: pd.DataFrame  # Categories as integer codes, in alphabetical order.
    subscribed: np.ndarray

    @property
    def name(self) -> str:
        """Which published file this is, judged by its values and not by how it was saved."""
        values = np.column_stack([self.inputs, self.subscribed]).astype("<f4")
        checksum = f"{zlib.crc32(values.tobytes()):08x}"
        return PUBLISHED_FILES.get(checksum, f"not one of the published files (CRC {checksum})")


def read_clients(path: Path, decimal: str = ".") -> Clients:
    cells = _read_cells(path)
    header, rows = list(map(_normalize_name, cells.iloc[0])), cells.iloc[1:]
    schema = max(SCHEMAS, key=lambda names: len(set(map(_normalize_name, names)) & set(header)))
    for name in [*schema, LABEL]:
        if (column_count := header.count(_normalize_name(name))) != 1:
            problem = "more than one" if column_count else "no"
            raise UserError(
                f"{path} has {problem} column {name!r}; "
                f"its header must name these once each: {', '.join([*schema, LABEL])}"
            )
    if rows.empty:
        raise UserError(f"{path} has no rows below its header; download it again")
    columns = {
        name: _parse_column(path, name, rows.iloc[:, header.index(_normalize_name(name))], decimal)
        for name in [*schema, LABEL]
    }
    subscribed = columns.pop(LABEL) == "yes"
    codes = {
        name: pd.factorize(values, sort=True)[0] if name in CATEGORIES else values.to_numpy()
        for name, values in columns.items()
    }
    return Clients(pd.DataFrame(codes, dtype=float), subscribed.to_numpy())


def _normalize_name(column_name: str) -> str:
    """Tools rewrite the dots and underscores in column names as each other, or as spaces."""
    return re.sub(r"[\s._-]", "", column_name)


def _read_cells(path: Path) -> pd.DataFrame:
    """The rows that are not blank, as trimmed lower-case text."""
    try:
        text = path.read_text("utf-8-sig")
        # Skips whatever precedes the header, such as a title or Excel's `sep=` line.
        header = _HEADER_LINE.search(text)
        cells = pd.read_csv(
            io.StringIO(text[header.start() if header else 0 :]),  # Line 1 gives the separator.
            sep=None,
            engine="python",
            header=None,
            dtype=str,
            keep_default_na=False,
        )
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}); check FILE") from error
    except (ValueError, csv.Error) as error:
        raise UserError(
            f"{path} is truncated or not a CSV table ({' '.join(str(error).split())}); "
            "download it again, or save it as CSV in UTF-8"
        ) from error
    cells = cells.fillna("").apply(lambda column: column.str.strip().str.lower())
    cells = cells[(cells != "").any(axis="columns")]
    if cells.empty:
        raise UserError(f"{path} is empty; download it again")
    return cells


def _parse_column(path: Path, name: str, text: pd.Series, decimal: str) -> pd.Series:
    if name in CATEGORIES:
        values, expected = text, f"one of {', '.join(CATEGORIES[name].split())}"
        valid = text.isin(CATEGORIES[name].split())
    else:
        other = "," if decimal == "." else "."
        values = pd.to_numeric(text.str.replace(decimal, "."), errors="coerce")
        valid, kind = np.isfinite(values) & ~text.str.contains(other, regex=False), "number"
        if name not in _ECONOMY:
            # In a column of counts, 2.000 is more likely two thousand than two.
            valid &= (values % 1 == 0) & ~text.str.endswith(f"{decimal}000")
            kind = "whole number"
        expected = f"a {kind} with no thousands separator"
        if other in "".join(text):
            expected += f" (if {other!r} marks decimals, pass --decimal {other})"
    if not valid.all():
        row_index = int(valid.argmin())
        raise UserError(
            f"{path}, data row {row_index + 1}: {name!r} is {text.iloc[row_index]!r}; "
            f"make it {expected}, or download the file again"
        )
    return values
