# camvid_qd.py with SGD in place of the solver: 2,000 picture passes, with no augmentation.
_base_ = ["./camvid_qd.py"]

train_dataloader = dict(batch_size=4, sampler=dict(type="InfiniteSampler", shuffle=True))
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=500, val_interval=500)
optim_wrapper = dict(optimizer=dict(lr=0.03))
param_scheduler = [dict(type="PolyLR", power=0.9, eta_min=1e-4, by_epoch=False)]
default_hooks = dict(
    checkpoint=dict(
        _delete_=True, type="CheckpointHook", by_epoch=False, interval=100, max_keep_ckpts=2
    )
)
