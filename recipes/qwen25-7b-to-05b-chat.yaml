# Teach Qwen2.5 0.5B to answer as Qwen2.5 7B does, on conversations.
# Hardware: one node of 8 GPUs with 40 GB or more each. Not run.
#   nemo-distill run recipes/qwen25-7b-to-05b-chat.yaml data.train=chats.jsonl
teacher:
  weights: hf://Qwen/Qwen2.5-7B-Instruct
student:
  weights: hf://Qwen/Qwen2.5-0.5B-Instruct
data:
  train: chats.jsonl # rows of `messages`; the assistant's turns are the targets
  seq_length: 4096
loss:
  logits: {divergence: skew_kl}
  lm: {weight: 0.2}
optim: {lr: 2.0e-5, weight_decay: 0}
train: {epochs: 2, global_batch_size: 64}
parallel: {devices: 8}
