# Distil Llama 3.1 8B into Llama 3.2 1B, with both architectures from NeMo's recipes.
# Hardware: one node of 8 GPUs with 80 GB each. Not run. Both models are gated: log in with `hf auth login`.
#   nemo-distill run recipes/llama31-8b-to-llama32-1b.yaml data.train=/data/corpus_text_document
teacher:
  nemo_recipe: llama31_8b
  weights: hf://meta-llama/Llama-3.1-8B # or a NeMo 2 checkpoint
student:
  nemo_recipe: llama32_1b
  weights: hf://meta-llama/Llama-3.2-1B
data:
  train: corpus_text_document # a Megatron .bin/.idx pair, or any other source
  seq_length: 8192
loss:
  lm: {weight: 0.1}
optim: {lr: 1.0e-4}
train: {steps: 5000, global_batch_size: 128, save_every: 250}
parallel: {devices: 8}
