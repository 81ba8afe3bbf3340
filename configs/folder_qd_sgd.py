# folder_qd.py with SGD on random crops in place of the solver. Start from this one to give each
# branch a stock decode head: docs/mmsegmentation.md shows how.
_base_ = ["./folder_qd.py"]

crop_size = (320, 320)
model = dict(backbone=dict(int8=False), data_preprocessor=dict(size=crop_size))
train_pipeline = [
    dict(type="QDLoadImage"),
    dict(type="QDLoadMask"),
    _base_.shrink,
    dict(type="RandomCrop", crop_size=crop_size),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]
train_dataloader = dict(
    batch_size=4,
    sampler=dict(type="QDSampler", shuffle=True),
    dataset=dict(pipeline=train_pipeline),
)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=500, val_interval=10**9)
optim_wrapper = dict(optimizer=dict(lr=0.03))
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=100))
