"""Zip archives, which are read in place as if they were folders."""
