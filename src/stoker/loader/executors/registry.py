"""The executors by name. Each one is imported only when a loader asks for it."""

import pkgutil

from stoker.errors import check_choice
from stoker.loader.executors.base import Executor

_EXECUTORS = {
    "threads": "stoker.loader.executors.threads:ThreadExecutor",
    "processes": "stoker.loader.executors.processes:ProcessExecutor",
    "ray": "stoker.loader.executors.ray:RayExecutor",
}


def executor_class(name: str) -> type[Executor]:
    check_choice("executor", name, _EXECUTORS)
    return pkgutil.resolve_name(_EXECUTORS[name])
