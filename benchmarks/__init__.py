"""Stoker beside its peers. Every module here that has `WORKLOADS` is found by `__main__`."""
