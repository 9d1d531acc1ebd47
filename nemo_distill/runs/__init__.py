"""The run folder: what it records, and when a recipe may continue it. Needs no torch."""
