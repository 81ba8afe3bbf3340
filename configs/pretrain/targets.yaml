# An example of choosing the members yourself.
members: 2
transforms: [flip, grey, jitter, "rotation(-15, 15)"]
targets:
  - {colour: invariant}
  - {flip: sensitive, rotation: 0.5}
