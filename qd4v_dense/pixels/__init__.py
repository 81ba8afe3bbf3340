"""Linear segmentation heads in plain torch: their solver, their fusion and their scores."""
