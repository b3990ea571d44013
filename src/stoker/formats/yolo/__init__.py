"""Datasets with a YOLO label file for each picture."""
