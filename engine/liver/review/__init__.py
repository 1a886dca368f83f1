"""The files by which a person checks a liver case: key slices, meshes and the 3-D scene."""
