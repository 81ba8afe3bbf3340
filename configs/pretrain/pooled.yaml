# Whole copies of a ResNet's last stage, which differ in the paper's phenotype on the paper's five
# transforms.
base: dense.yaml
phenotype: pooled
transforms: [crop, flip, jitter, grey, blur]
dilations: []
closeness: []
steps: 300
size: 160
precision: float32
