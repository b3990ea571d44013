"""The nodes of the tree beneath a `Dataset`, one module for each operation."""
