# Your own images, with unlike members and the non-linear head. This is the default config.
# docs/default-segmenter.md says what `preset` chooses from the data.
_base_ = ["./folder_qd.py"]

preset = "default"
model = dict(
    backbone=dict(output_stride=32),
    decode_head=dict(_delete_=True, type="QDDetailHead"),
    fusion=dict(price=0.3),
)
train_cfg = dict(max_locations=150_000)
