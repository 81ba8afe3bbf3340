"""The backbones that commands take when none is named.

Anyone may download their weights without an account, under the Apache License 2.0.
"""

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
DINOV2_B = "vit_base_patch14_dinov2.lvd142m"
DINOV2_L = "vit_large_patch14_dinov2.lvd142m"
CONVNEXT = "convnext_tiny.fb_in1k"
RESNET = "resnet18.a1_in1k"
SAM2 = "hf-hub:facebook/sam2.1-hiera-tiny"
STUDENT = "convnext_pico.d1_in1k"

# benchmarks/int8.py measures what a segmenter on DINOv2-S or B loses by int8. DINOv2-L has not been
# compared in that way: the scores of the preset `best` are with int8.
TAKE_INT8 = (DINOV2, DINOV2_B, DINOV2_L, "facebook/dinov2-small")

PRESETS = ("fast", "default", "best")  # how much time a task's default members are given
FAMILIES = ("flip", "turns", "scale", "light", "colour", "blur")  # of views of an image
