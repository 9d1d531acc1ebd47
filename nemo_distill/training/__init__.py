"""What runs in a rank. Start reading at `train.py`."""
