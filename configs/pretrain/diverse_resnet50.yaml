# The paper's second rival, the diverse ensemble: quality, with the members' predictions pushed apart.
base: multihead_resnet50.yaml
diversity: predictions
diversity_weight: 0.5
temperature: 6
