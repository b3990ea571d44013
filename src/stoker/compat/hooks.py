"""Registers Stoker with other libraries when they are imported, without importing them itself."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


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


def _create_formatter(**options: Any) -> Any:
    """Creates the formatter. It is imported here, as `datasets` is incomplete at registration."""
    from stoker.compat.huggingface import StokerFormatter

    return StokerFormatter(**options)


def _register_format() -> None:
    # A release of `datasets` that lacks this name must not fail to import because of Stoker.
    if register := getattr(sys.modules["datasets.formatting"], "_register_formatter", None):
        register(_create_formatter, "stoker")


def _get_split_batches(scheduler: Any) -> bool:
    """Returns a scheduler's `split_batches`, or True while it trains from a Stoker loader.

    Whether it trains from a loader is decided at its first step. A program that trains from other
    data may hold a loader's iterator open, such as for validation, and must keep its schedule.
    """
    attributes = vars(scheduler)
    any_loop_open = getattr(sys.modules.get("stoker.loader.prefetch"), "any_loop_open", None)
    in_loop = any_loop_open is not None and any_loop_open()
    if "_trains_from_stoker" not in attributes:
        active = scheduler.gradient_state.active_dataloader
        other_data = active is not None and type(active).__module__ != "stoker.compat.accelerate"
        attributes["_trains_from_stoker"] = in_loop and not other_data
    return bool(attributes["split_batches"] or (in_loop and attributes["_trains_from_stoker"]))


def _set_split_batches(scheduler: Any, value: bool) -> None:
    vars(scheduler)["split_batches"] = value


def _patch_scheduler() -> None:
    """Makes Accelerate's schedulers step once for each optimizer step when a loader feeds them.

    Unless its `split_batches` is true, such a scheduler steps once for each process, because it
    expects a schedule sized by the length of an unsharded `DataLoader`. A loader's length is
    already that of one rank. `accelerator.prepare` offers no hook for objects of other libraries,
    so the attribute is replaced with a property.
    """
    if scheduler := getattr(sys.modules["accelerate.scheduler"], "AcceleratedScheduler", None):
        scheduler.split_batches = property(_get_split_batches, _set_split_batches)


def install() -> None:
    """Hooks into `datasets` and Accelerate, immediately or when they are imported."""
    actions = {"datasets.formatting": _register_format, "accelerate.scheduler": _patch_scheduler}
    for name, action in actions.items():
        if name in sys.modules:
            action()
        else:
            sys.meta_path.insert(0, _PostImportFinder(name, action))
