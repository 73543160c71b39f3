"""The default for one objective over real and integer variables."""
