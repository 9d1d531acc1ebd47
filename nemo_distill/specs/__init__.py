"""Plain values that describe a model, a layout and a pruning. Needs no torch."""
