"""Fast, exactly resumable data loading for machine-learning training.

The names in `__all__`, `stoker.extend` and `stoker.compat` are the public API. Every other module
is private and may change.
"""

import lazy_loader as _lazy

from stoker.compat import hooks as _hooks

# The names in `__init__.pyi` are imported on first use, so `import stoker` does not load NumPy or
# the engine. That keeps start-up quick for subprocesses and for programs that never read data.
__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)

_hooks.install()
