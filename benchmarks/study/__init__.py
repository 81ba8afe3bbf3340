"""The study of what diversity is worth. Run it as ``python benchmarks/study``."""
