# A teacher in a layout of its own: GPT-2 is split over two ranks, and DistilGPT-2 is data-parallel on the same two.
# Hardware: two CPU cores and 8 GB of memory, or two of any GPU.
#   nemo-distill run recipes/teacher-layout.yaml
teacher:
  weights: hf://openai-community/gpt2
  parallel: {tensor: 2}
student:
  weights: hf://distilbert/distilgpt2
data:
  train: builtin://pydoc
  seq_length: 256
  validation_tokens: 4096
optim: {lr: 1.0e-4, warmup_steps: 3}
train: {steps: 24, global_batch_size: 2, eval_every: 24, save_every: 24, keep_checkpoints: 1}
parallel: {devices: 2}
