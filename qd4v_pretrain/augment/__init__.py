"""The transformed views on which invariance is trained and measured."""
