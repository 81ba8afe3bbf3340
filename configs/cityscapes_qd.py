# The published frozen protocol on Cityscapes: 512x512 crops, stride 16, batch norm and a linear
# layer on the last stage, 40k iterations of SGD at 0.001, least-squares fusion of the members.
# With a supervised ResNet-50 and five members the paper's Table 3 gives 41.0 mIoU, against 39.6
# for one backbone. That has not been reproduced: this config has met only a generated tree.
# The batch of 8, the augmentation and the decay are those of mmsegmentation's 40k schedule.
_base_ = ["./cityscapes_qd_fast.py"]

crop_size = (512, 512)
model = dict(
    data_preprocessor=dict(size=crop_size),
    backbone=dict(amp=False),
    decode_head=dict(in_index=(3,)),
    fusion=dict(method="least_squares", baseline=False, per_class=False, balance=0),
)

train_pipeline = [
    dict(type="QDLoadImage"),
    dict(type="QDLoadMask"),
    dict(type="RandomResize", scale=(2048, 1024), ratio_range=(0.5, 2.0), keep_ratio=True),
    dict(type="RandomCrop", crop_size=crop_size, cat_max_ratio=0.75),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]
train_dataloader = dict(
    batch_size=8,
    sampler=dict(type="QDSampler", shuffle=True),
    dataset=dict(pipeline=train_pipeline),
)

train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=40000, val_interval=4000)
optim_wrapper = dict(optimizer=dict(lr=0.001))
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=4000))
