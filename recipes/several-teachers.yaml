# A teacher for each kind of row: GPT-Neo, which has read code, for Python's manual, and GPT-2 for plain questions.
# Hardware: two CPU cores and 6 GB of memory, or any GPU.
#   nemo-distill run recipes/several-teachers.yaml
teachers:
  code: {weights: hf://EleutherAI/gpt-neo-125m} # run by transformers
  prose: {weights: hf://openai-community/gpt2} # run by Megatron
student:
  weights: hf://distilbert/distilgpt2
data:
  train: # A row may also name its own: {"text": "...", "teacher": "code"}
    - {path: "builtin://pydoc", teacher: code, weight: 0.8}
    - {path: "builtin://ships", split: validation, teacher: prose} # the split that has answers
  seq_length: 256
  validation_tokens: 4096
optim: {lr: 1.0e-4, warmup_steps: 3}
train: {steps: 24, global_batch_size: 2, eval_every: 24, save_every: 24, keep_checkpoints: 1}
