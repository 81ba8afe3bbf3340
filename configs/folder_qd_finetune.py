# Your own images: the solver first, then a short fine-tuning of the backbone and those heads.
# With --load-from RUN, a finished run takes the solver's place.
_base_ = ["./folder_qd_sgd.py"]

# Small batches give poor statistics, and solved heads rely on their own, so all are kept.
model = dict(backbone=dict(frozen_stages=1, norm_eval=True), decode_head=dict(norm_eval=True))
custom_hooks = [dict(type="QDSolverHook"), dict(type="QDFusionHook")]
train_cfg = dict(max_iters=300)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=0.0005, weight_decay=0.01))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, end=20, by_epoch=False),
    dict(type="PolyLR", power=0.9, by_epoch=False),
]
