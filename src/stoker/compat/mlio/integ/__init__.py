"""Converters between MLIO's tensors and other libraries, with one module for each library."""
