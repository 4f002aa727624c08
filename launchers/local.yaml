# This machine, without Slurm: one trainer rank and one replica. They share the GPU if there is only one.
kind: local
gpus_per_node: 1
