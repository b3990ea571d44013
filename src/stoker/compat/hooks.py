"""Meets other libraries whichever is imported first, without importing them."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


class _Watcher:
    """A finder that lets the usual ones find a module, and acts once that has run."""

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
            spec.loader = _Loader(spec.loader, self._action)
        return spec


class _Loader:
    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action()


def _formatter(**options: Any) -> Any:
    """Imports on first use, since `datasets` is only half imported when the format is added."""
    from stoker.compat.huggingface import StokerFormatter

    return StokerFormatter(**options)


def _register_format() -> None:
    # A release of `datasets` that lacks this name must not fail to import because of Stoker.
    if register := getattr(sys.modules["datasets.formatting"], "_register_formatter", None):
        register(_formatter, "stoker")


def install() -> None:
    """Makes `with_format("stoker")` work on Hugging Face datasets."""
    if "datasets.formatting" in sys.modules:
        _register_format()
    else:
        sys.meta_path.insert(0, _Watcher("datasets.formatting", _register_format))
