# Teach DistilGPT-2 with SmolLM2, which has another tokenizer, on the Python language reference.
# Hardware: two CPU cores and 6 GB of memory, or any GPU.
#   nemo-distill run recipes/cross-tokenizer.yaml
teacher:
  weights: hf://HuggingFaceTB/SmolLM2-135M
student:
  weights: hf://distilbert/distilgpt2
data:
  train: builtin://pydoc
  seq_length: 256
  validation_tokens: 4096
loss:
  logits: {cross_tokenizer: true, weight: 0.5}
  lm: {weight: 0.5}
optim: {lr: 1.0e-4, warmup_steps: 3}
train: {steps: 24, global_batch_size: 2, micro_batch_size: 2, eval_every: 24, save_every: 24, keep_checkpoints: 1}
