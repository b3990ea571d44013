"""Registers Stoker with other libraries when they are imported, without importing them itself."""

from __future__ import annotations

import sys
from typing import Any

from stoker.imports import after_import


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
    after_import("datasets.formatting", _register_format)
    after_import("accelerate.scheduler", _patch_scheduler)
