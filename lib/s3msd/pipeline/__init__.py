"""Run the notebooks as DVC stages: fingerprints, profiles, the launcher and publishing."""
