"""Benchmarks of Stoker and other loaders. `__main__` collects the `WORKLOADS` of every module."""
