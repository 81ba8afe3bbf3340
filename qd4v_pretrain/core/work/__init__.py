"""Ways to get through long work: ahead of time, in smaller batches, or in several processes."""
