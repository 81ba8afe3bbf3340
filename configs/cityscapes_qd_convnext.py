# cityscapes_qd.py for ConvNeXt-T, or for its ensemble as --backbone.
# The paper has no segmentation figure for ConvNeXt. This config has met only a generated tree.
_base_ = ["./cityscapes_qd.py"]

model = dict(backbone=dict(source="convnext_tiny.fb_in1k"))
