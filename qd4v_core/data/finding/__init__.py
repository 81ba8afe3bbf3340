"""Lists a data set's files, and says what their names and folders mean."""
