"""The `plan` job: resection surfaces, and the order in which a confirmed one is cut."""
