"""Write masks as a DICOM SEG or RTSTRUCT that refers to the series on which they lie."""
