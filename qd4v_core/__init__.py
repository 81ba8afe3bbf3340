"""What every task needs, in plain torch and timm: data, backbones, runs and one life cycle."""

__version__ = "0.2.0"
