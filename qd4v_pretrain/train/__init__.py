"""Pre-training: the recipe, the losses and the loop."""
