"""Standing in for a GPU, and for a faulty one."""
