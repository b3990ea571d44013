"""Encoded columns to values, a module for each kind. Features know nothing of files."""
