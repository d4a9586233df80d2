"""Workflows for CI services, and what binary builds need in them."""
