"""CSV, JSON Lines and text. `dialect`, `rows` and `cells` also work on bytes with no index."""
