"""Finds, builds and loads the native kernels. `loader` is the entry point."""
