"""The import path that stored pickles of fused models refer to."""
