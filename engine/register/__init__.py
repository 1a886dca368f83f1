"""The `register` job for one pair: align a moving scan to a fixed one, and store it on the fixed scan's grid."""
