"""A user's corrections of masks: unsaved drafts, saved versions, and applying them to a stored case."""
