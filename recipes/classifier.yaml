# Distil a sequence classifier or reward model into half of its layers.
# Hardware: two CPU cores and 6 GB of memory for a teacher of SmolLM2-135M's size, or any GPU.
#   nemo-distill run recipes/classifier.yaml teacher.weights=my-classifier/ data.train=labelled.jsonl
# With no classifier yet, train one first, and give its run folder as teacher.weights:
#   nemo-distill run recipes/classifier.yaml name=teacher teacher=null data.train=labelled.jsonl num_labels=2 \
#     "student={weights: hf://HuggingFaceTB/SmolLM2-135M}"
task: single_label # or multi_label, or regression for a reward model
teacher:
  weights: my-classifier/
student:
  prune: {num_layers: 15, calibration_rows: 16}
data:
  train: labelled.jsonl # {"text": "...", "label": 0}
  seq_length: 256
loss:
  lm: {weight: 0.5} # the labels' term; 0 if the rows have none
optim: {lr: 5.0e-5}
train: {epochs: 2, global_batch_size: 2, micro_batch_size: 2, keep_checkpoints: 1}
