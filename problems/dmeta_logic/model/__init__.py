"""Networks, experiments and their pure transformations."""
