"""What runs in a rank: NeMo's trainer assembled, and the jobs that use it."""
