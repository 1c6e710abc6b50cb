"""Predicting physics from keypoints, by Latent Dynamics Reasoning."""
