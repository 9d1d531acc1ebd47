# Teach Gemma 3 1B to answer as the text model of Gemma 3 4B does.
# Hardware: one node of 8 GPUs with 40 GB or more each. Not run.
#   nemo-distill run recipes/gemma3-4b-to-1b.yaml data.train=chats.jsonl
teacher:
  weights: hf://google/gemma-3-4b-it # gated: accept its licence, and `hf auth login`
student:
  weights: hf://google/gemma-3-1b-it # It has one KV head, so it takes no tensor parallelism.
data:
  train: chats.jsonl
  seq_length: 4096
loss:
  lm: {weight: 0.2}
optim: {lr: 2.0e-5, weight_decay: 0}
train: {epochs: 2, global_batch_size: 64}
parallel: {devices: 8}
