# CamVid with the published head and fusion: the last stage alone, no class balance, least squares
# over the members. The solver fits it, on the training split alone.
# docs/results.md has the score that it reaches.
_base_ = ["./camvid_qd.py"]

dataset = dict(split_by="published")
model = dict(
    backbone=dict(int8=False),
    decode_head=dict(in_index=(3,)),
    fusion=dict(method="least_squares", baseline=False, per_class=False, balance=0),
)
train_cfg = dict(refit=False)
