"""DICOM: from a heap of files to studies, their volumes and their labels."""
