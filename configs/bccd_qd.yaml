_BASE_: boxes_qd.yaml
QD4V: {VERTICAL_FLIP: true}
