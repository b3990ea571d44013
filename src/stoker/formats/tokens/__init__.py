"""Files of token ids and other numbers: Megatron's pairs, flat `.bin` files and `.npy` arrays."""
