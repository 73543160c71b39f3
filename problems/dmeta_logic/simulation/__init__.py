"""Kernels that compute steady states and scores."""
