"""Masks for scans that have none, from models that other packages run."""
