# The published fine-tuned protocol: ade20k_qd.py with every layer training.
# With a supervised ResNet-50 and five members the paper's Table 3 gives 42.3 mIoU, against 40.1
# for one backbone. That has not been reproduced: this config has met only a generated tree.
# The trunk moves, so the single backbone is a run of its own: pass a timm name as --backbone.
_base_ = ["./ade20k_qd.py"]

model = dict(backbone=dict(branches="members", frozen_stages=-1, norm_eval=False))
