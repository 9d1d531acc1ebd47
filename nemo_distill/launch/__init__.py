"""Starting ranks: on this machine, among the tasks of `torchrun` or `srun`, and through Slurm.

The command's own process, the launcher, never imports NeMo. A server process does, once, and forks a rank for each
piece of work. Under `torchrun` or `srun` the first task leads, and the others only start the ranks that it asks for.
"""
