"""What a readout says of its own data: folds, suspect labels, and what to label next."""
