"""A rank's part of a Megatron GPT: building it, loading it, and running it on a packed batch."""
