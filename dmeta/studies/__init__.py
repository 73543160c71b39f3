"""Studies: many independent runs over a grid of configurations, as one Dataset."""
