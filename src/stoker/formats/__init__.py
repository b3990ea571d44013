"""A module for each file format: index it, read rows as encoded columns, declare features."""
