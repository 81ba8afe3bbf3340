# An example of choosing the members yourself. Every other setting is the default.
members: 2
transforms: [flip, grey, jitter, "rotation(-15, 15)"]
targets:
  - {colour: blind}
  - {flip: sensitive, rotation: 0.5}
