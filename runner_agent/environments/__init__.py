"""Pythons: interpreters, fresh environments and the self-contained agent."""
