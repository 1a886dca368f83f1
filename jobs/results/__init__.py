"""Opening, checking, reporting and exporting a results folder."""
