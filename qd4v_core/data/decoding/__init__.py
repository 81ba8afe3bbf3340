"""From files to pixels and text."""
