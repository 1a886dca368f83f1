"""Sort the frames of a series into volumes, and find the grid and contrast phase of each."""
