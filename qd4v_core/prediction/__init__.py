"""A loaded model, and ``qd4v predict`` for any task."""
