"""The images that pre-training learns from and reports on."""
