"""File formats of checkpoints and studies."""
