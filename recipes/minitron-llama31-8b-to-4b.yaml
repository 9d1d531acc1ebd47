# Minitron: cut the width of Llama 3.1 8B to 4B by importance, and distil the 8B into it.
# Hardware: one node of 8 GPUs with 80 GB each. Not run. The model is gated.
#   nemo-distill run recipes/minitron-llama31-8b-to-4b.yaml data.train=/data/corpus
teacher:
  weights: hf://meta-llama/Llama-3.1-8B
student:
  prune: {hidden_size: 3072, ffn_hidden_size: 9216, calibration_rows: 1024}
data:
  train: corpus/
  seq_length: 8192
optim: {lr: 1.0e-4, warmup_steps: 40}
train: {steps: 10000, global_batch_size: 256, save_every: 250}
parallel: {devices: 8, tensor: 2}
