"""Turns text and chat messages into token ids, with the tokenizers of other libraries."""
