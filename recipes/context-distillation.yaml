# Teach a model to answer as if it had read a document that only its teacher, the same model, is shown.
# Hardware: two CPU cores and 6 GB of memory, or any GPU.
#   nemo-distill cache recipes/context-distillation.yaml data.train=questions.jsonl
#   nemo-distill run recipes/context-distillation.yaml data.train=questions.jsonl
teacher:
  weights: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  cache: {path: cache/context}
student:
  weights: hf://HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: questions.jsonl # {"context": "the document", "context_id": "its name", "prompt": "...", "completion": "..."}
  seq_length: 256
loss:
  average: context # Each document weighs the same, however many questions it has.
optim: {lr: 1.0e-4, weight_decay: 0}
train: {epochs: 1, global_batch_size: 1, eval_every: 100, save_every: 100}
