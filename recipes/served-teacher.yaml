# A teacher behind vLLM or SGLang gives its 20 likeliest tokens, and the ranks hold the student alone.
# Hardware: two CPU cores and 8 GB of memory, with the stand-in server. Not run against a real vLLM or SGLang.
#   python -m nemo_distill.verify.server hf://HuggingFaceTB/SmolLM2-360M &   # or: vllm serve HuggingFaceTB/SmolLM2-360M
#   nemo-distill run recipes/served-teacher.yaml
teacher:
  url: http://127.0.0.1:8000/v1
  model: HuggingFaceTB/SmolLM2-360M
  api: vllm # or sglang
  top_k: 20
student:
  weights: hf://HuggingFaceTB/SmolLM2-135M
data:
  train: builtin://pydoc
  seq_length: 256
  validation_tokens: 4096
optim: {lr: 3.0e-5, warmup_steps: 3}
train: {steps: 24, global_batch_size: 2, eval_every: 24, save_every: 24, keep_checkpoints: 1}
