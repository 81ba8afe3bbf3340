"""Backbones, behind one feature interface. No other folder knows how one is built."""
