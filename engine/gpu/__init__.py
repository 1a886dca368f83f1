"""Using a GPU: whether one works, when it is worth it, sharing its memory, and decoding on it."""
