"""Score against time: our presets beside fine-tuned networks, on one machine."""
