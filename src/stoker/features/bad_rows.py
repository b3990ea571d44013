"""Runs a function on each row, and distinguishes bad data from errors that must be raised."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from stoker.errors import OptionError, StorageError
from stoker.runtime import INLINE, Runtime

T = TypeVar("T")
Report = TypeVar("Report")

# The built-in errors that describe bad input, as opposed to a bug.
_INPUT_ERRORS = ValueError, OSError, EOFError, SyntaxError, OverflowError, RecursionError
# Failures of the environment or the configuration, which no single row causes.
_FATAL_ERRORS = StorageError, OptionError, ImportError, MemoryError, ConnectionError, TimeoutError
# HTTP clients and frameworks report such failures with their own classes, or with a RuntimeError.
_FATAL_CLASS_NAME = re.compile("OutOfMemory|Connect|Timeout|AcceleratorError")
_FATAL_MESSAGE = re.compile("can't allocate memory|CUDA error|RESOURCE_EXHAUSTED")


def try_each(
    function: Callable[[T], Any],
    values: Sequence[T],
    on_error: Callable[[int, Exception], Report | None],
    *,
    runtime: Runtime = INLINE,
    grain: int = 1,
) -> tuple[list[Any], dict[int, Report]]:
    """Calls `function` on each value, and continues after a bad row.

    Args:
        function: Computes one row's result.
        values: The argument for each row.
        on_error: Called with the row's index and the error that `function` raised. It returns a
            report if the row is bad, or None to let the error propagate. Prefer a message to the
            error itself, whose traceback keeps the row's buffers alive.
        runtime: Shares the rows among its threads. The default runs them on the calling thread.
        grain: The minimum number of rows that a thread takes at a time.

    Returns:
        The results, with None for each bad row, and the reports by index, in row order.
    """
    results: list[Any] = [None] * len(values)
    reports: dict[int, Report] = {}

    def run(start: int, stop: int) -> None:
        for index in range(start, stop):
            try:
                results[index] = function(values[index])
            except Exception as error:
                if (report := on_error(index, error)) is None:
                    raise
                reports[index] = report

    runtime.spread(len(values), run, grain)
    return results, {index: reports[index] for index in sorted(reports)}


def is_sample_error(error: Exception) -> bool:
    """Whether an error from a user's function marks a bad sample.

    Every error does, except a failure of the environment, such as lack of memory or a timeout.
    """
    if isinstance(error, OSError) and isinstance(reason := getattr(error, "reason", 0), Exception):
        return is_sample_error(reason)  # urllib wraps the real failure.
    class_names = " ".join(cls.__name__ for cls in type(error).__mro__)
    if isinstance(error, _FATAL_ERRORS) or _FATAL_CLASS_NAME.search(class_names):
        return False
    if isinstance(error, RuntimeError) and _FATAL_MESSAGE.search(str(error)):
        return False
    return not (isinstance(error, OSError) and error.errno is not None)


def is_data_error(error: Exception) -> bool:
    """Whether an error from Stoker's own code, or from a library that it calls, means bad data.

    A library raises its own exception classes deliberately, so those count. Of the built-in
    classes, only a few describe input. The rest, such as TypeError and KeyError, indicate a bug.
    """
    built_in = type(error).__module__ == "builtins"
    return is_sample_error(error) and (not built_in or isinstance(error, _INPUT_ERRORS))
