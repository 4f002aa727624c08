# Whole 8-GPU nodes in the default partition, running the Python environment that launches the job.
# docs/sites.md shows how to extend this for your site.
kind: slurm
partition: null
account: null
time: "4:00:00"
gpus_per_node: 8
exclusive: true
