"""A teacher behind a server: the connection, and the protocols of vLLM and SGLang. Needs neither torch nor NeMo."""
