"""Typed questions that can be put to a case or a cohort."""
