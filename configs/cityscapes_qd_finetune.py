# The published fine-tuned protocol: cityscapes_qd.py with every layer training.
# With a supervised ResNet-50 and five members the paper's Table 3 gives 65.2 mIoU, against 61.7
# for one backbone. That has not been reproduced: this config has met only a generated tree.
# The trunk moves, so the single backbone is a run of its own: pass a timm name as --backbone.
_base_ = ["./cityscapes_qd.py"]

model = dict(backbone=dict(branches="members", frozen_stages=-1, norm_eval=False))
