# The published protocol on Pascal VOC: 07+12 trainval, scored on 07 test, with a frozen backbone.
# The paper reports 50.8 AP (82.5 AP50) for its supervised ResNet-50, and 48.8 (80.3) for one
# backbone. That has not been reproduced: this config has met only a generated VOCdevkit.
_BASE_: _base_/faster_rcnn_qd.yaml
INPUT:
  MIN_SIZE_TRAIN: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
  MIN_SIZE_TEST: 800
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0025
  WARMUP_ITERS: 100
  STEPS: [96000, 128000]
  MAX_ITER: 144000
QD4V:
  DATA:
    SPLIT_BY: published
    HELD_OUT: 0.03 # ours: about 500 images, to fit the fusion on
  FUSION: {BASELINE: false}
  TILES: {SIDE: 0} # every image is resized, whatever its size
