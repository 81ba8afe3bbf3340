"""What the commands do with a segmenter."""
