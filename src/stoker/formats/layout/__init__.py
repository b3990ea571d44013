"""A folder's layout: which of its files are data, in which format, split and class."""
