"""Read DICOM headers. Importing `tags` or `entries` loads pydicom, so other modules import them on first use."""
