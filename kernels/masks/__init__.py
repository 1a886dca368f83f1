"""Binary masks and label maps: components, distances, morphology, measurements and surfaces."""
