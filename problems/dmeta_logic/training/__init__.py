"""The optimisation problems of logic models."""
