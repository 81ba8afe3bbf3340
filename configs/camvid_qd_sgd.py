# camvid_qd_published.py with SGD in place of the solver: 2,000 images, with no augmentation.
# docs/results.md has the score that it reaches.
_base_ = ["./camvid_qd_published.py"]

train_dataloader = dict(batch_size=4, sampler=dict(type="QDSampler", shuffle=True))
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=500, val_interval=10**9)
optim_wrapper = dict(optimizer=dict(lr=0.1))
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=100))
