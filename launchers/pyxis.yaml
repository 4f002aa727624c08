# Slurm with Pyxis and Enroot. Set launcher.container.image to an image that holds the engines (docs/sites.md).
extends: slurm
container:
  runtime: pyxis
  args: [--no-container-entrypoint]
