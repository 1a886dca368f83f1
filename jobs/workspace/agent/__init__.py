"""Answer questions in words, from the results of skills alone."""
