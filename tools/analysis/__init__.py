"""Sets finished runs side by side. It reads only their JSON files."""
