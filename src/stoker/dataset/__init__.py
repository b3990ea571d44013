"""The immutable `Dataset`, and the tree of views beneath it."""
