"""Finding cases: which files are scans, which are masks, and which belong together."""
