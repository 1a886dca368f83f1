"""Looking at scans before they are prepared, to decide a recipe or to forecast a run."""
