"""Iterated local search for bits, categorical variables and permutations."""
