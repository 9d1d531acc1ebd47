# Cut SmolLM2-135M to 20 layers and heal it: a real distillation on a laptop.
# Hardware: two CPU cores and 6 GB of memory, or any GPU.
#   nemo-distill run recipes/quickstart.yaml
teacher:
  weights: hf://HuggingFaceTB/SmolLM2-135M
student:
  prune: {num_layers: 20, calibration_rows: 8}
data:
  train: builtin://pydoc # the language reference that comes with Python
  seq_length: 256
  validation_tokens: 4096
optim:
  lr: 3.0e-4
  warmup_steps: 3
train:
  steps: 24
  global_batch_size: 2
  micro_batch_size: 2
  eval_every: 24
  save_every: 12
  keep_checkpoints: 1
