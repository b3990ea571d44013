"""Protobuf messages to encoded columns, laid out as a tree of features calls for."""
