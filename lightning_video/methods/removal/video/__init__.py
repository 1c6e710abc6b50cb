"""Removal with a Wan or Helios transformer."""
