"""A cohort in other programs' formats."""
