"""Datasets with annotations in COCO's JSON."""
