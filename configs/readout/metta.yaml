# The rival MeTTA: give one backbone, whose features are averaged over views of each picture.
# The paper does not say how many.
base: published.yaml
views: 10
