# The rival MeTTA: give one backbone, whose features are averaged over views of each image.
# The paper does not say how many.
base: published.yaml
views: 10
