"""What a detector says of its own data: folds, mistakes, suspect labels, what to label next."""
