"""Bytes by range, and the cache. Storage knows nothing of what the bytes mean."""
