# Qwen3-30B-A3B on 32 H100s, which train and generate in turn.
extends: base/qwen3-30b-a3b.yaml
launcher: {extends: slurm, time: 100}
placement: colocated
trainer: {nodes: 4, parallel: {ep: 8}}
generator: {parallel: {tp: 2}}
