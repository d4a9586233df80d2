"""Running jobs and single commands under a lease."""
