# The paper's supervised ConvNeXt-T on ImageNet-1k.
base: published.yaml
backbone: convnext_tiny.fb_in1k
