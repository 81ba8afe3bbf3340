# The paper's supervised ResNet-50 on ImageNet-1k, from torchvision's IMAGENET1K_V2 weights.
base: published.yaml
backbone: resnet50.tv2_in1k
