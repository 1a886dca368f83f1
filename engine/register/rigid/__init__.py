"""Find the rigid transform between two scans."""
