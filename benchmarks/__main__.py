"""python -m benchmarks [WORKLOAD ...]: compares Stoker with other loaders."""

import argparse
import dataclasses
import importlib
import json
import os
import pkgutil
import shutil
from pathlib import Path

from benchmarks import harness

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
)


def find_workloads() -> dict[str, harness.Workload]:
    """Returns the workloads of every benchmark module, by name.

    This imports all the modules, so each must import its dependencies inside its functions.
    """
    names = [info.name for info in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f"benchmarks.{n}") for n in names if n != "__main__"]
    return {
        workload.name: dataclasses.replace(workload, location=(module.__name__, index))
        for module in modules
        for index, workload in enumerate(getattr(module, "WORKLOADS", ()))
    }


def main() -> None:
    workloads = find_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["imagenet"], help=", ".join(workloads))
    parser.add_argument("--only", help="contenders to run, separated by commas")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=harness.ROOT / "target" / "benchmarks")
    parser.add_argument("--json", type=Path, help="a file to add every round's rates to")
    parser.add_argument("--baseline", type=Path, help="another built checkout to compare with")
    options = parser.parse_args()
    for name in options.workloads:
        if name not in workloads:
            parser.error(f"unknown workload {name!r}; choose from {', '.join(workloads)}")
        workload = workloads[name]
        folder = harness.prepared(options.work / (workload.folder or name), workload.prepare)
        for cache in folder.glob(f"cache-{name}-*"):
            shutil.rmtree(cache)
        names = options.only.split(",") if options.only else list(workload.contenders)
        baseline = options.baseline and options.baseline.absolute()
        scores = harness.measure(workload, names, folder, options.rounds, baseline)
        print(harness.report(workload, scores), flush=True)
        if options.json:
            saved = json.loads(options.json.read_text()) if options.json.exists() else {}
            saved[name] = {key: dataclasses.asdict(score) for key, score in scores.items()}
            options.json.write_text(json.dumps(saved, indent=1))


if __name__ == "__main__":
    main()
