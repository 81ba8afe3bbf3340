"""Trains and scores a segmenter through mmengine's runner."""
