"""What a segmenter or a detector gives for one image, and the files that hold it."""
