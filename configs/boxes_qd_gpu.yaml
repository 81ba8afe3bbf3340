# As boxes_qd.yaml, for those who have a GPU: Detectron2's full-width detectors.
# These settings are a judgement, not a measurement: they have never run on a GPU.
_BASE_: _base_/faster_rcnn_qd.yaml
INPUT:
  MIN_SIZE_TRAIN: [480, 544, 608, 672, 736, 800]
  MIN_SIZE_TEST: 672
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0003
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 200
  MAX_ITER: 4000
  CHECKPOINT_PERIOD: 500
QD4V: {OPTIMISER: adamw}
