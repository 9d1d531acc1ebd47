# From prompts alone: Qwen3 1.7B writes the answers, and Qwen3 8B corrects each token.
# Hardware: one node of 8 GPUs with 80 GB each. Not run.
#   nemo-distill run recipes/qwen3-8b-on-policy.yaml data.train=prompts.jsonl
teacher:
  weights: hf://Qwen/Qwen3-8B
student:
  weights: hf://Qwen/Qwen3-1.7B
data:
  train: prompts.jsonl # {"prompt": "..."}, or `messages` that end with the user's turn
  seq_length: 2048
  chat_template_kwargs: {enable_thinking: false}
# A GPU decodes its 64 answers as one batch, and prefills each of their 16 prompts once.
sampling: {max_new_tokens: 1024, samples: 4, batch_size: 64}
optim: {lr: 1.0e-5, weight_decay: 0}
train: {on_policy: 1, steps: 200, global_batch_size: 512, micro_batch_size: 4}
parallel: {devices: 8}
