# Distil Qwen2.5 72B into the 1.5B on one node: the teacher has TP8, and the student plain data parallelism.
# Hardware: 8 GPUs with 80 GB each. Run only on the simulated GPU.
#   nemo-distill run recipes/qwen25-72b-to-15b.yaml data.train=chats.jsonl
teacher:
  weights: hf://Qwen/Qwen2.5-72B-Instruct
  parallel: {tensor: 8} # The student's 2 KV heads would hold a shared layout to TP2, where the teacher does not fit.
student:
  weights: hf://Qwen/Qwen2.5-1.5B-Instruct
data:
  train: chats.jsonl
  seq_length: 4096
optim: {lr: 3.0e-5}
train: {epochs: 1, global_batch_size: 64, save_every: 200}
parallel: {devices: 8}
