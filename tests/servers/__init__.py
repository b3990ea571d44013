"""Servers on loopback for the tests and benchmarks of remote data."""
