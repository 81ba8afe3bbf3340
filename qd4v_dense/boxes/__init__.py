"""Detected boxes without a framework: matching, fusing, scoring and drawing."""
