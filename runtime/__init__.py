"""Woodstar's Python API, which `__init__.pyi` lists. Importing one module of it stays cheap."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
