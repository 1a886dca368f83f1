"""`prepare --channels`: several scans of one patient, stored on one grid."""
