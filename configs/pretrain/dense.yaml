# Members for dense tasks. docs/study.md has the trials that chose these settings.
phenotype: dense
transforms: [crop, context, jitter, scale]
dilations: [3, 0.5, 2]
closeness: [1, 0.125, 1] # the second member learns where things are, and is a poorer classifier
