"""Score one predicted label map against the true one."""
