"""mechmask shows what loss masking does inside a language model.

The public names are listed in `__init__.pyi`, where type checkers and editors read them too. Each is imported on
first use, so that `import mechmask` and `mechmask --help` do not wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
