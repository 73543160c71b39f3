"""Local search kernels."""
