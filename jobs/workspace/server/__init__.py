"""The HTTP server behind `ctprep serve`."""
