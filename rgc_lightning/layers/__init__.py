"""Modules that users put in their own networks."""
