"""Containers, through the Docker SDK."""
