"""Decoding with a KV cache, on the training weights and in the training layout. Start reading at `decoder.py`."""
