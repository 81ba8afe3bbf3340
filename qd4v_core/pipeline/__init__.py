"""The life cycle of a model, written once for every task."""
