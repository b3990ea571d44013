"""Computes the order of samples. This package is pure arithmetic, and reads no data."""
