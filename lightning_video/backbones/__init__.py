"""The video transformers, VAEs and text encoders, and how their weights are opened and exported."""
