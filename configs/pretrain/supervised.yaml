# Cross-entropy on labels beside distillation. The images must be in class folders that match
# the backbone's classes. Every other setting is the default: see docs/pretraining.md.
objective: supervised
