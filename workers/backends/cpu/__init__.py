"""The CPU back end: numba kernels that sum every output in one fixed order.

`recorder` records a model's forward pass as a table of operations, and `program` replays the table
on all cores in one native call. See docs/cpu_backend.md.
"""
