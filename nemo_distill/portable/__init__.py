"""Megatron's layers without Transformer Engine, and its ranks without a GPU.

Every patch of another package lives here. Patches are applied in rank processes alone, never in the caller's.
"""
