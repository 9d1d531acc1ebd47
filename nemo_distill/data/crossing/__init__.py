"""Rows under two tokenizers: what tokens spell, the buckets that both vocabularies share, and the pairs of targets."""
