"""Draws decoded rows, as an HTML page or as a contact sheet."""
