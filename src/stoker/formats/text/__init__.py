"""CSV, JSON and plain text files.

`dialect`, `rows` and `cells` need no index, so they also work on streams such as pipes.
"""
