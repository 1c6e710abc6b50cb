"""Removing a masked object from a video or a picture."""
