# The paper's MoCo-v2 ResNet-50 on ImageNet-1k. Pass MoCo's 800-epoch checkpoint as --backbone.
base: published.yaml
objective: moco
moco_queue: 65536
moco_momentum: 0.999
moco_temperature: 0.2
min_crop: 0.6 # ours: the paper does not give its weak views. They are two such crops
# The paper's text says AdamW and its supplement 0.03, which is MoCo's rate for SGD and very high
# for AdamW. The other reading is `--cfg-options optimiser=sgd`.
optimiser: adamw
lr: 0.03
weight_decay: 1.0e-4 # MoCo's
average: 0
