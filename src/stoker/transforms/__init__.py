"""Random and fixed changes to images, described without decoding any pixels."""
