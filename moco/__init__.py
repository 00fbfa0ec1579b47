"""Momentum contrast. `__init__.pyi` lists the exports. Each is imported when first used, so this loads no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
