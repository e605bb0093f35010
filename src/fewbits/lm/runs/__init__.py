"""The main job, and the folders that it writes."""
