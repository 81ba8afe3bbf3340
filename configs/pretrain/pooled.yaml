# Members that all stay good classifiers, and differ in the paper's pooled phenotype on its five
# transforms. docs/results.md has what they reach. They gain less than the default's on dense tasks.
phenotype: pooled
transforms: [crop, flip, jitter, grey, blur]
dilations: []
closeness: []
steps: 300
size: 160
precision: float32
