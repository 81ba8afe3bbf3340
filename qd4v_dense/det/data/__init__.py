"""What a detector is trained on: views of images, their targets, and batches of them."""
