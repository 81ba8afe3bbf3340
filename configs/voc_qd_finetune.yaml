# As voc_qd.yaml, with the backbone training from res3 on, as is usual in Detectron2.
# The paper reports 56.2 AP (84.9 AP50), and 55.1 (82.8) for one backbone. Not reproduced.
# The trunk moves, so the single backbone is a run of its own: pass a timm name as --backbone.
_BASE_: voc_qd.yaml
MODEL:
  BACKBONE: {FREEZE_AT: 2}
QD4V: {BRANCHES: members}
