# convnext_tiny.yaml on ImageNet-100: a folder of 100 classes, or all of ImageNet with
# `--cfg-options class_list=FILE` to name them.
base: convnext_tiny.yaml
classes: 100
