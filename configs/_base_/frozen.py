# A frozen ensemble with a linear head on each branch, fitted by the solver. Every segmentation
# config starts from this one. docs/segmentation.md explains each key.
custom_imports = dict(imports=["qd4v_dense.seg"])
default_scope = "mmseg"

# `qd4v train-seg` hands this section to the three data loaders, and sets the heads' num_classes.
dataset = dict(root=None)

model = dict(
    type="QDSegmentor",
    backbone=dict(type="QDBackbone", source=None, branches="all", output_stride=16, amp="auto"),
    decode_head=dict(type="QDHead", in_index=(1, 2, 3)),
    fusion=dict(method="simplex", shrinkage=0.01, baseline=True, per_class=True, balance="auto"),
    test_cfg=dict(mode="whole"),
)

test_pipeline = [dict(type="QDLoadImage"), dict(type="QDLoadMask"), dict(type="PackSegInputs")]
tta_views = dict(
    type="TestTimeAug",
    transforms=[
        [dict(type="Resize", scale_factor=r, keep_ratio=True) for r in (0.75, 1.0, 1.25, 1.5)],
        [dict(type="RandomFlip", prob=p, direction="horizontal") for p in (0.0, 1.0)],
        [dict(type="QDLoadMask")],
        [dict(type="PackSegInputs")],
    ],
)
tta_pipeline = [dict(type="QDLoadImage"), tta_views]
val_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="QDSegDataset", pipeline=test_pipeline),
)
train_dataloader = val_dataloader
test_dataloader = val_dataloader
val_evaluator = dict(type="QDMetric")
test_evaluator = val_evaluator

train_cfg = dict(type="QDSolverLoop", max_locations=200_000, l2="auto", refit=True)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")

# For SGD. With `share_batch`, train_dataloader.batch_size is that of all processes together.
share_batch = True
optim_wrapper = dict(
    type="OptimWrapper", optimizer=dict(type="SGD", lr=0.001, momentum=0.9, weight_decay=0.0005)
)
param_scheduler = [dict(type="PolyLR", power=0.9, eta_min=1e-4, by_epoch=False)]
custom_hooks = [dict(type="QDFusionHook")]
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", max_keep_ckpts=1),
    visualization=dict(type="SegVisualizationHook"),
)
visualizer = dict(
    type="SegLocalVisualizer", name="visualizer", vis_backends=[dict(type="LocalVisBackend")]
)
log_processor = dict(by_epoch=False)
randomness = dict(seed=0)
