"""Detection data sets, whatever their format."""
