"""The teacher cache's format. Needs neither torch nor NeMo."""
