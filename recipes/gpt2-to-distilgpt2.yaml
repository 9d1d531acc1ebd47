# Bring DistilGPT-2 closer to GPT-2 on a new kind of text.
# Hardware: two CPU cores and 6 GB of memory, or any GPU.
#   nemo-distill run recipes/gpt2-to-distilgpt2.yaml
teacher:
  weights: hf://openai-community/gpt2
student:
  weights: hf://distilbert/distilgpt2
data:
  train: builtin://pydoc
  seq_length: 256
  validation_tokens: 4096
optim: {lr: 1.0e-4, warmup_steps: 3}
train: {steps: 24, global_batch_size: 2, micro_batch_size: 2, eval_every: 24, save_every: 24, keep_checkpoints: 1}
