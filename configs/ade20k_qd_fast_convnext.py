# ade20k_qd_fast.py for ConvNeXt-T, or for its ensemble as --backbone.
# The paper has no segmentation figure for ConvNeXt. This config has met only a generated tree.
_base_ = ["./ade20k_qd_fast.py"]

model = dict(backbone=dict(source="convnext_tiny.fb_in1k"))
