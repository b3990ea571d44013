"""Fast, exactly resumable data loading for machine-learning training.

The names in `__all__`, `stoker.extend` and `stoker.compat` are the public API. Every other module
is private and may change.
"""

import lazy_loader as _lazy

from stoker.compat import hooks as _hooks

# Each name of `__init__.pyi` is imported on first use, so that a helper process, or a program that
# only may load data, does not pay for NumPy and the engine.
__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)

_hooks.install()
