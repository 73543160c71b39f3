"""Statistics over the runs of a study. Each reduces the `run` dimension and keeps the others."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
