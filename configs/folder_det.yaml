# The default: light heads on frozen, unlike members. QD4V.PRESET chooses the members, the sizes,
# the anchors, the views and the schedule from the data. To change a key, set it in a config whose
# _BASE_ is this file. In an edited copy, delete ANCHOR_GENERATOR, or the preset will keep it.
_BASE_: _base_/faster_rcnn_qd.yaml
MODEL:
  FPN: {OUT_CHANNELS: 96}
  ANCHOR_GENERATOR: {SIZES: [[20, 40], [72, 120], [192, 320]]}
  RPN:
    IN_FEATURES: [p3, p4, p5]
    CONV_DIMS: [32]
    IOU_THRESHOLDS: [0.35, 0.55]
    BBOX_REG_LOSS_TYPE: giou
    BBOX_REG_LOSS_WEIGHT: 4.0
    PRE_NMS_TOPK_TRAIN: 300
    PRE_NMS_TOPK_TEST: 600
    POST_NMS_TOPK_TRAIN: 200
    POST_NMS_TOPK_TEST: 300
  ROI_HEADS:
    NAME: QDROIHeads
    IN_FEATURES: [p3, p4]
    BATCH_SIZE_PER_IMAGE: 96
    POSITIVE_FRACTION: 0.5
    PROPOSAL_APPEND_GT: false
    SCORE_THRESH_TEST: 0.01
  ROI_BOX_HEAD: {FC_DIM: 256, CONV_DIM: 64, POOLER_SAMPLING_RATIO: 1}
  ROI_BOX_CASCADE_HEAD: {BBOX_REG_WEIGHTS: [[5.0, 5.0, 2.5, 2.5], [10.0, 10.0, 5.0, 5.0]]}
  ROI_MASK_HEAD: {NUM_CONV: 3, CONV_DIM: 64, CLS_AGNOSTIC_MASK: true}
  ROI_KEYPOINT_HEAD: {CONV_DIMS: [64, 64, 64, 64, 64, 64]}
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.003
  WEIGHT_DECAY: 0.4
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  CHECKPOINT_PERIOD: 300
QD4V:
  PRESET: default
  NECK: qd
  OPTIMISER: muon
  SHAPES_PER_IMAGE: 16
  KEEP_GB: 5.0
  DROPOUT: 0.25
  REFIT: 0.3
  QUANTISE: true
  INT8: true
  PRECISION: auto
  FUSION: {IOU_THRESH: 0.65}
