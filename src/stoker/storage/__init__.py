"""Byte-range reads of local and remote files, and the cache. Nothing here parses a format."""
