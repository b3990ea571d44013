"""Parses protobuf messages into encoded columns, following a tree of features."""
