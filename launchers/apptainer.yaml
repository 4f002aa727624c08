# Slurm with Apptainer. Set launcher.container.image to an image that holds the engines (docs/sites.md).
extends: slurm
container:
  runtime: apptainer
