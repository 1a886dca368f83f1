"""The order in which a confirmed surface is cut, for `ctprep sequence`."""
