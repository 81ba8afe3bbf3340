"""What train-seg, evaluate, predict, prune, distill and export do with a segmenter."""
