"""Runs code when another library is imported, without importing that library."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> None:
    """Calls `action` once the module has been imported, or at once if it already has."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _PostImportFinder(name, action))


class _PostImportFinder:
    """An import hook that calls `action` after a module has been imported.

    `wrapt.register_post_import_hook` does the same, but importing wrapt takes about three times as
    long as importing Stoker, and every worker process would pay for it.
    """

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None:
            spec.loader = _PostImportLoader(spec.loader, self._action)
        return spec


class _PostImportLoader:
    """Wraps a module's loader, to call `action` once the module has run."""

    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action()
