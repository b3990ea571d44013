"""Megatron-Energon's prepared datasets and metadatasets."""
