"""Readers and writers of single files: volumes, tables, meshes, transforms and web pages."""
