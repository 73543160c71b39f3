"""Archive-based hybrid scatter search."""
