# Distil SmolLM2-360M into low-rank adapters on SmolLM2-135M.
# Hardware: two CPU cores and 6 GB of memory, or any GPU.
#   nemo-distill run recipes/lora.yaml
teacher:
  weights: hf://HuggingFaceTB/SmolLM2-360M
student:
  weights: hf://HuggingFaceTB/SmolLM2-135M
  lora: {rank: 16, alpha: 32}
data:
  train: builtin://pydoc
  seq_length: 256
  validation_tokens: 4096
optim: {lr: 1.0e-3}
train: {steps: 30, global_batch_size: 2, micro_batch_size: 2, eval_every: 15, save_every: 15}
