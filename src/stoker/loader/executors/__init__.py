"""Where batches are built: in threads, in processes or on Ray. All give the same bytes."""
