# What the paper's recipes share, as its authors' program computes it:
#   0.9 mean_i CE_i + 0.1 x 6^2 sum_i KL(baseline || member_i) + 0.2 sum_i<j exp(-mean_k |p_ik - p_jk|)
# These are for GPUs and ImageNet, and have not been run in full. Every setting that shapes the
# result is spelled out, so that none follows QD4V's own defaults.
split_by: published
members: 5
branch_stage: 4
dilations: []
batch_norm: auto # batch statistics, unless a pass has fewer than 16 images
train_classifier: true
nudge: 0.002 # ours: identical members would stay identical

objective: supervised
quality_weight: 0.9
label_smoothing: 0.1
logit_weight: 0.1
temperature: 6
map_weight: 0
feature_weight: 0
closeness: []

diversity: pairwise
phenotype: pooled
diversity_weight: 0.2
transforms: [crop, flip, jitter, grey, blur]
transforms_per_step: 0

epochs: 20
batch_size: 128
size: 224
min_crop: 1
reuse: 1

optimiser: sgd
lr: 0.5
momentum: 0.9
beta2: 0.999
weight_decay: 8.0e-5
updates: plain
rank: 0
warmup: 0.25 # 5 epochs
average: 0.25 # a decay of 0.99998 over ImageNet-1k's 200,000 steps
pull_back: 0

precision: float32
save_seconds: 600
report_images: 1000
