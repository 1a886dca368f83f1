"""DICOM SEG and RTSTRUCT objects: match them to their series, and turn them into masks."""
