"""Makes and stores ensembles, in plain torch and timm."""

__version__ = "0.2.0"
