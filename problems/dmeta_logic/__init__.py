"""Boolean logic models of cell signalling, trained in the manner of CellNOpt."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
