"""From files to token rows, to packed and blended sequences, to micro-batches. Needs no NeMo."""
