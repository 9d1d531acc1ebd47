# A teacher of a family that Megatron lacks: transformers runs GPT-Neo as it is, and nothing is converted.
# Hardware: two CPU cores and 6 GB of memory, or any GPU.
#   nemo-distill run recipes/transformers-teacher.yaml
teacher:
  weights: hf://EleutherAI/gpt-neo-125m
  backend: transformers # which auto would choose too
student:
  weights: hf://distilbert/distilgpt2
data:
  train: builtin://pydoc
  seq_length: 256
  validation_tokens: 4096
optim: {lr: 1.0e-4, warmup_steps: 3}
train: {steps: 24, global_batch_size: 2, eval_every: 24, save_every: 24, keep_checkpoints: 1}
