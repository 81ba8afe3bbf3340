"""The one way to find, read and split users' files, under every command and both frameworks."""
