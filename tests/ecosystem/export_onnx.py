"""Export each test network to ONNX, with an input and its float64 output beside it.

python -m tests.ecosystem.export_onnx DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import torch

from .models import BUILDERS, make_images, make_oracle, randomize_parameters


def export_network(name: str, directory: Path) -> Path:
    """Write ``name.onnx`` and ``name.npz``. The example has another batch size than the export."""
    model = randomize_parameters(BUILDERS[name]()).eval()
    path = directory / f"{name}.onnx"
    torch.onnx.export(model, (make_images(model),), path, dynamic_shapes=[{0: "batch"}])
    x = make_images(model, 7) * 4
    with torch.no_grad():
        np.savez(
            path.with_suffix(".npz"), input=x.numpy(), output=make_oracle(model)(x.double()).numpy()
        )
    return path


if __name__ == "__main__":
    torch.manual_seed(0)
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    for network in BUILDERS:
        export_network(network, output_directory)
