"""Random and fixed image transforms, planned without decoding any pixels."""
