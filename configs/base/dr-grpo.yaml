# Dr. GRPO (arXiv 2503.20783): divides by neither the rewards' spread nor the replies' length.
extends: grpo.yaml
algorithm: {baseline: group, normalize_std: false, reduction: constant, kl_coef: 0}
