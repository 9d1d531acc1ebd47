# From prompts alone: SmolLM2-135M-Instruct writes the answers, and SmolLM2-360M-Instruct corrects each token.
# Hardware: two CPU cores and 8 GB of memory, or any GPU.
#   nemo-distill run recipes/on-policy.yaml data.train=prompts.jsonl
teacher:
  weights: hf://HuggingFaceTB/SmolLM2-360M-Instruct
student:
  weights: hf://HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: prompts.jsonl # {"prompt": "..."}, or `messages` that end with the user's turn
  seq_length: 256
sampling: {max_new_tokens: 64}
eval: {rows: 16}
optim: {lr: 5.0e-5, weight_decay: 0}
train: {on_policy: 1, steps: 20, global_batch_size: 8, micro_batch_size: 4, eval_every: 10, save_every: 10}
