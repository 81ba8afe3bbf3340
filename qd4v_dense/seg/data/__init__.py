"""The data set that mmsegmentation is given, its transforms, and its own data sets."""
