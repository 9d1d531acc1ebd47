# Put a document into a LoRA adapter: the teacher answers questions with it, and the student learns to without.
# Hardware: two CPU cores and 6 GB of memory, or any GPU.
#   nemo-distill generate recipes/document-to-adapter.yaml --to answers.jsonl
#   nemo-distill cache recipes/document-to-adapter.yaml data.train=answers.jsonl
#   nemo-distill run recipes/document-to-adapter.yaml data.train=answers.jsonl
teacher:
  weights: hf://HuggingFaceTB/SmolLM2-360M-Instruct
  cache: {path: cache/document}
student:
  weights: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  # A sheet of made-up facts, and questions on it. Yours: {path: questions.jsonl, context: handbook.txt}
  train: {path: "builtin://ships", context: "builtin://ships"}
  validation: {path: "builtin://ships", context: "builtin://ships"} # other wordings, with answers
  seq_length: 256
sampling: {max_new_tokens: 32, temperature: 0}
eval: {score: number}
optim: {lr: 1.0e-3, weight_decay: 0}
train: {epochs: 8, global_batch_size: 1, eval_every: 50, save_every: 50}
