# Blood cells, which have no up or down. docs/results.md has the score that it reaches.
_BASE_: boxes_qd.yaml
QD4V: {VERTICAL_FLIP: true, FIT_SIZE: false}
