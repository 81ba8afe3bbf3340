"""A small segmenter that is trained whole on a larger one's predictions, in plain torch."""
