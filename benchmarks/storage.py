"""Results on disk: JSON files, written atomically."""

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from . import UserError


def prepare_directory(directory: Path) -> None:
    """Fails now, and not after the first run, if results cannot be saved in `directory`."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UserError(f"--output: cannot write to {directory}: {error.strerror}") from error


def get_result_path(directory: Path, label: str, settings: Mapping[str, object]) -> Path:
    """The name depends on every setting, so that no result overwrites another."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return directory / f"{label}-{digest[:12]}.json"


def save_json(path: Path, result: Mapping[str, object]) -> None:
    """Afterwards `path` holds either all of `result` or its previous content."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("w", encoding="utf-8") as file:
            print(json.dumps(result, separators=(",", ":")), file=file, flush=True)
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def load_json[Result](path: Path, parse: Callable[[Any], Result], hint: str) -> Result:
    try:
        return parse(json.loads(path.read_bytes()))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a result, or is truncated ({error}); {hint}") from error


def load_results[Result](directory: Path, parse: Callable[[Any], Result]) -> list[Result]:
    """The results in an output directory, which is created if it is missing."""
    prepare_directory(directory)
    hint = "remove it, or choose another --output"
    return [load_json(path, parse, hint) for path in sorted(directory.glob("*.json"))]


def round_for_json(value: float) -> float | None:
    """Six significant digits, or None for NaN and infinity, which JSON lacks."""
    return float(f"{value:.6g}") if math.isfinite(value) else None
