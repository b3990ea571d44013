"""Mosaic's streaming datasets, whose shards are in the MDS format."""
