"""What train-det, evaluate and predict do with a detector."""
