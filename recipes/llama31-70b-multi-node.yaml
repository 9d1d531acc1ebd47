# Distil Llama 3.1 70B into the 8B on long sequences, with tensor, pipeline and context parallelism.
# Hardware: 4 nodes of 8 GPUs with 80 GB each, under Slurm. Run only on the simulated GPU. Both models are gated.
#   nemo-distill submit recipes/llama31-70b-multi-node.yaml data.train=/data/corpus slurm.account=NAME
teacher:
  weights: hf://meta-llama/Llama-3.1-70B
student:
  weights: hf://meta-llama/Llama-3.1-8B
data:
  train: corpus/
  seq_length: 16384
optim: {lr: 3.0e-5}
train: {steps: 4000, global_batch_size: 64, save_every: 100}
hardware: {gpu: h100}
# The first choice of `nemo-distill plan`. For other GPUs, or another number of them, ask it again.
parallel: {nodes: 4, devices: 8, tensor: 2, pipeline: 2, virtual_pipeline: 4, context: 2}
slurm:
  time: "04:00:00" # The job saves and requeues itself until the run is finished.
