# The paper's first rival: the same network, trained by the quality loss alone.
base: resnet50.yaml
quality_weight: 1
logit_weight: 0
diversity: none
