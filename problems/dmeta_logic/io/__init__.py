"""File formats of networks and experiments."""
