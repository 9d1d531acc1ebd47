"""Whole models in one CPU process: import, random start, pruning and export."""
