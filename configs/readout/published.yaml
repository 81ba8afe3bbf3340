# The paper's protocol: bicubic to 224 and a centre crop, pooled features of the last stage, its
# sweeps, least squares over the members alone, and a refit on train and val.
# None of its figures has been reproduced. docs/reproducing.md says where it is silent.
protocol: published
fuse_baseline: false
