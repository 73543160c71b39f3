"""Parallel simulated annealing."""
