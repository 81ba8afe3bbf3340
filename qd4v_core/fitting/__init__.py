"""Optimisers, schedules and fusion weights, which several tasks share."""
