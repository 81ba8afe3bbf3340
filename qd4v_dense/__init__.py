"""Puts ensembles to work on dense tasks. Only `seg` imports mmsegmentation."""
