"""Reading and writing videos, pictures and sound."""
