# Run the teacher once, and train any number of students from its stored outputs.
# Hardware: two CPU cores and 6 GB of memory, or any GPU. In fp32 the cache takes 14 minutes, and each run 5.
#   nemo-distill cache recipes/cached-teacher.yaml
#   nemo-distill run recipes/cached-teacher.yaml name=slow optim.lr=3e-5
#   nemo-distill run recipes/cached-teacher.yaml name=fast optim.lr=1e-4
#   nemo-distill report runs/slow runs/fast
teacher:
  weights: hf://HuggingFaceTB/SmolLM2-360M
  cache: {path: cache/smollm2-360m, mode: top_k, k: 64}
student:
  weights: hf://HuggingFaceTB/SmolLM2-135M
data:
  train: builtin://pydoc
  seq_length: 256
  validation_tokens: 4096
train: {steps: 30, global_batch_size: 2, micro_batch_size: 2, eval_every: 10, save_every: 30}
