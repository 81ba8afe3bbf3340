# The published frozen protocol: 512x512 crops, stride 16, batch norm and a linear layer on the
# last stage, 40k iterations of SGD at 0.001, least-squares fusion of the members. Needs a GPU.
# With a supervised ResNet-50 and five members the paper gives 41.0 mIoU, against 39.6 for one
# backbone. That has not been reproduced: this config has met only a generated tree.
# The batch of 8, the augmentation and the decay follow mmsegmentation's Cityscapes 40k schedule.
_base_ = ["./_base_/frozen.py"]

# Reads the labelIds files as they are distributed. The test split has no public labels, so val is
# reported and the fusion is fitted on a seeded twentieth of train.
dataset = dict(
    root="data/cityscapes",
    images="leftImg8bit/{split}",
    masks="gtFine/{split}",
    picture_suffix="_leftImg8bit",
    mask_suffix="_gtFine_labelIds",
    splits=("train", "val"),
    held_out=0.05,
    mask_values=[7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33],
    classes=[
        "road", "sidewalk", "building", "wall", "fence", "pole", "traffic light", "traffic sign",
        "vegetation", "terrain", "sky", "person", "rider", "car", "truck", "bus", "train",
        "motorcycle", "bicycle",
    ],
    palette=[
        [128, 64, 128], [244, 35, 232], [70, 70, 70], [102, 102, 156], [190, 153, 153],
        [153, 153, 153], [250, 170, 30], [220, 220, 0], [107, 142, 35], [152, 251, 152],
        [70, 130, 180], [220, 20, 60], [255, 0, 0], [0, 0, 142], [0, 0, 70], [0, 60, 100],
        [0, 80, 100], [0, 0, 230], [119, 11, 32],
    ],
)  # fmt: skip

crop_size = (512, 512)
model = dict(
    data_preprocessor=dict(size=crop_size),
    backbone=dict(amp=False),
    decode_head=dict(
        in_index=(3,),
        balance=0,
        fusion=dict(method="least_squares", baseline=False),
        loss_decode=dict(type="CrossEntropyLoss"),
    ),
)

train_pipeline = [
    dict(type="QDLoadPicture"),
    dict(type="QDLoadMask"),
    dict(type="RandomResize", scale=(2048, 1024), ratio_range=(0.5, 2.0), keep_ratio=True),
    dict(type="RandomCrop", crop_size=crop_size, cat_max_ratio=0.75),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]
train_dataloader = dict(
    batch_size=8,
    num_workers=4,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(pipeline=train_pipeline),
)

train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=40000, val_interval=4000)
optim_wrapper = dict(optimizer=dict(lr=0.001))
param_scheduler = [dict(type="PolyLR", power=0.9, eta_min=1e-4, by_epoch=False)]
default_hooks = dict(
    checkpoint=dict(
        _delete_=True, type="CheckpointHook", by_epoch=False, interval=4000, max_keep_ckpts=2
    )
)
