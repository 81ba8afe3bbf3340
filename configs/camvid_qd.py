# CamVid with the usual linear head and the solver. docs/results.md has the score that it reaches.
_base_ = ["./_base_/frozen.py"]

model = dict(backbone=dict(int8=True))
dataset = dict(
    root="data/camvid",
    images="{split}",
    masks="{split}annot",
    ignore_index=11,
    classes=[
        "sky", "building", "pole", "road", "pavement", "tree",
        "sign", "fence", "car", "pedestrian", "bicyclist",
    ],
    palette=[
        [128, 128, 128], [128, 0, 0], [192, 192, 128], [128, 64, 128], [60, 40, 222],
        [128, 128, 0], [192, 128, 128], [64, 64, 128], [64, 0, 128], [64, 64, 0], [0, 128, 192],
    ],
)  # fmt: skip
