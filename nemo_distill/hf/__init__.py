"""Hugging Face folders, read and written for any family. Needs no NeMo."""
