"""The analysis and rewriting behind `talu_cuda.convert`."""
