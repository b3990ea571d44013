"""`Dataset.join`: matching keys, and the node that reads both datasets."""
