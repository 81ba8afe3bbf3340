"""The segmenter in plain torch: its heads, their fitting and fusion, tiles and scores."""
