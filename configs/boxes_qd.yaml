# The plain detector: a thin FPN on a convolutional --backbone, for a few hundred labelled images.
# The INPUT sizes grow for small boxes, unless an option or another file sets one of them.
_BASE_: _base_/faster_rcnn_qd.yaml
MODEL:
  FPN: {IN_FEATURES: [res3, res4, res5], OUT_CHANNELS: 64}
  ANCHOR_GENERATOR: {SIZES: [[16, 23, 32, 45], [64, 80, 101, 128], [161, 203, 256, 322]]}
  RPN:
    IN_FEATURES: [p3, p4, p5]
    PRE_NMS_TOPK_TRAIN: 300
    PRE_NMS_TOPK_TEST: 300
    POST_NMS_TOPK_TRAIN: 200
    POST_NMS_TOPK_TEST: 200
  ROI_HEADS: {IN_FEATURES: [p3, p4, p5], BATCH_SIZE_PER_IMAGE: 96, POSITIVE_FRACTION: 0.5}
  ROI_BOX_HEAD: {FC_DIM: 256}
INPUT:
  MIN_SIZE_TRAIN: [288]
  MIN_SIZE_TEST: 288
  MAX_SIZE_TRAIN: 512
  MAX_SIZE_TEST: 512
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  MAX_ITER: 1500
  CHECKPOINT_PERIOD: 200
QD4V:
  FIT_SIZE: true
  OPTIMISER: adamw
  FUSION: {IOU_THRESH: 0.7}
