# ADE20k with our usual linear head and the solver: one pass over the images. The paper has no such
# figure; its frozen one is ade20k_qd.py's. This config has met only a generated tree.
_base_ = ["./_base_/frozen.py"]

# The scene-parsing challenge's files as they are distributed: the classes are 1 to 150, and 0 is
# ignored. Val is reported, and the fusion is fitted on a seeded twentieth of train.
dataset = dict(
    root="data/ade/ADEChallengeData2016",
    images="images/{split}",
    masks="annotations/{split}",
    splits=("train", "val"),
    split_names=dict(train="training", val="validation"),
    held_out=0.05,
    split_by="published",
    classes="ade20k",
    mask_values=list(range(1, 151)),
    ignore_index=0,
)

model = dict(backbone=dict(source="resnet50.tv2_in1k"))
train_cfg = dict(memory_gb=16.0, max_locations=500_000)

test_pipeline = [
    dict(type="QDLoadImage"),
    dict(type="Resize", scale=(2048, 512), keep_ratio=True),
    dict(type="QDLoadMask"),
    dict(type="PackSegInputs"),
]
train_dataloader = dict(num_workers=4, dataset=dict(pipeline=test_pipeline))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
