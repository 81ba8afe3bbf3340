"""A loaded model's results, and ``qd4v predict`` over many images or a video."""
