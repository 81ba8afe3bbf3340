# Detectron2's Faster R-CNN with an FPN, for each branch of a frozen ensemble.
VERSION: 2
SEED: 0
MODEL:
  META_ARCHITECTURE: QDRCNN
  # Only the colour of the padding depends on these: the backbone applies its own preprocessing.
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {NAME: build_qd_backbone, FREEZE_AT: 5}
  FPN: {IN_FEATURES: [res2, res3, res4, res5]}
  ANCHOR_GENERATOR: {SIZES: [[32], [64], [128], [256], [512]]}
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: [p2, p3, p4, p5]}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, POOLER_RESOLUTION: 7}
INPUT: {FORMAT: RGB}
DATALOADER: {FILTER_EMPTY_ANNOTATIONS: false}
