# For ResNets. Members differ in the dense phenotype, and one of them is held only loosely to the
# baseline: it learns where things are, at the cost of about 18 points of top-1.
rank: 0
feature_weight: 0
map_weight: 8
logit_weight: 1
closeness: [1, 0.125, 1]
dilations: [3, 0.5, 2]

phenotype: dense
transforms: [crop, context, jitter, scale]
roles: [[colour], [detail, crop], [], [position]]
diversity_weight: 50
spread: 0.27

steps: 150
size: 128
lr: 0.005
pull_back: 0.25
