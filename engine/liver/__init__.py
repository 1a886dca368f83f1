"""The `liver` job for one case: mend the vessels, measure the lesions, and make pictures to check them by."""
