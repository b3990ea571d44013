"""Decoded rows as something to look at: a page, or a contact sheet."""
