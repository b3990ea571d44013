"""Converters between tensors and other libraries. Each module imports only its own."""
