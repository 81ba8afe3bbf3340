"""A reader for each labelling tool's format of boxes and outlines."""
