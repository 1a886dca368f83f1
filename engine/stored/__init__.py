"""One case after it was stored: reading it, checking it, cutting patches from it and exporting it."""
