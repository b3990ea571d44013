"""Executors build batches in threads, in processes or on Ray. All produce the same bytes."""
