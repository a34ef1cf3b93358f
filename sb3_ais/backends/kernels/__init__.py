"""Numba kernels for small networks on a CPU. Each has a torch twin, which serves accelerators and export."""
