"""
Small Numba kernels for a CPU, which call nothing but the matrix product. Their twins are the networks in plain torch.

Each works on the rows from ``first`` to ``last``. No bit of a result depends on how the rows are dealt out.
"""
