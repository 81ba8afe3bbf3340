# Your own images, in any layout of docs/your-data.md, with a linear head on each branch.
_base_ = ["./_base_/frozen.py"]

# The mask is loaded after the image is shrunk, so scores are at the original size.
shrink = dict(type="QDLimitSize", max_side=1024)
test_pipeline = [
    dict(type="QDLoadImage"),
    shrink,
    dict(type="QDLoadMask"),
    dict(type="PackSegInputs"),
]
tta_pipeline = [dict(type="QDLoadImage"), shrink, _base_.tta_views]
model = dict(backbone=dict(int8=True))
train_cfg = dict(learning_curve=True)
train_dataloader = dict(dataset=dict(pipeline=test_pipeline))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
