"""What the user sees of a run: the terminal, the HTML page, TensorBoard and Weights & Biases."""
