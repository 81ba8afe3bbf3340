"""Linear readouts of an ensemble's features: classification, regression, few-shot and shift."""
