"""Refine a rigid pose into an affine or a deformable transform."""
