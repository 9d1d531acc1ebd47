"""Whole models through one CPU process, a tensor at a time: random start, pruning and export."""
