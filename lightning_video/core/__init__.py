"""Value types, errors, keyed randomness and file handling that every other layer uses."""
