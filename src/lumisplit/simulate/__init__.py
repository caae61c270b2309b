"""Scenes, photons and the published data sets."""
