"""The one way to find and read users' files, under every command and both frameworks."""
