"""The schemas of `params.yaml`, and the paths of a run."""
