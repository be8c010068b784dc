"""Run the files that export_onnx.py wrote. Needs numpy and onnxruntime, and no torch.

python tests/ecosystem/run_in_onnxruntime.py DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime


def main(directory: Path) -> None:
    paths = sorted(directory.glob("*.onnx"))
    if not paths:
        sys.exit(f"no .onnx files in {directory}")
    for path in paths:
        example = np.load(path.with_suffix(".npz"))
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        (output,) = session.run(None, {session.get_inputs()[0].name: example["input"]})
        np.testing.assert_allclose(output, example["output"], rtol=3e-5, atol=3e-5)
        print(f"{path.name}: matches float64 in onnxruntime {onnxruntime.__version__}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
