"""How dmeta and its applications compile, cache and call numba kernels."""

import os

# Spinning OpenMP threads make a launch cost milliseconds on shared cores. OpenMP reads this when it starts.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from dmeta.jit.arrays import copy, record
from dmeta.jit.compiler import compile_concurrently, compile_once, function_type, kernel, specialise

__all__ = ["compile_concurrently", "compile_once", "copy", "function_type", "kernel", "record", "specialise"]
