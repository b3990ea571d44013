"""The nodes that implement a `Dataset`, with one module for each operation."""
