"""Figures, widgets and pages. They never run a model. `__init__.pyi` lists what an experiment's report may use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
