"""Work that is shared between processes or threads."""
