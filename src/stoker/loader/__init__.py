"""Turns a dataset into a stream of batches: sampling, executors, saved state and statistics."""
