"""Fast, exactly resumable data loading for machine-learning training."""
