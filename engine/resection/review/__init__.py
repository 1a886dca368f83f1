"""What a person looks at to judge a plan: the 3-D scene, the cut on the scan, and the page of one case."""
