"""`Dataset`, and the tree of nodes that implements it."""
