"""Files that people write, and settings."""
