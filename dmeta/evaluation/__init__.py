"""Evaluate batches of solutions with a Python function or a compiled kernel."""
