# Cityscapes with the usual linear head and the solver: one pass over the images. The paper has no
# such figure; its frozen one is cityscapes_qd.py's. This config has met only a generated tree.
_base_ = ["./_base_/frozen.py"]

# Reads the labelIds files as they are distributed. The test split has no public labels, so val is
# reported and the fusion is fitted on a seeded twentieth of train.
dataset = dict(
    root="data/cityscapes",
    images="leftImg8bit/{split}",
    masks="gtFine/{split}",
    image_suffix="_leftImg8bit",
    mask_suffix="_gtFine_labelIds",
    splits=("train", "val"),
    held_out=0.05,
    split_by="published",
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
    mask_values=[7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33],
    ignore_index="others",
)  # fmt: skip

model = dict(backbone=dict(source="resnet50.tv2_in1k"))
train_cfg = dict(memory_gb=16.0, max_locations=500_000)
train_dataloader = dict(num_workers=4)
val_dataloader = train_dataloader
test_dataloader = train_dataloader
