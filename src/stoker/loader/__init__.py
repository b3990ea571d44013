"""From a dataset to a stream of batches: steps, executors, state and statistics."""
