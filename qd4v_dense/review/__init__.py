"""The arithmetic of `audit` and `suggest`, and the files that they write."""
