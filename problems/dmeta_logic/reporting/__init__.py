"""Figures, exported files and the HTML report."""
