"""Starting, hearing and ending this node's workers."""
