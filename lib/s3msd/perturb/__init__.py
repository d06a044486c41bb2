"""Section 2.3: find a key object in an image, and add noise to it."""

from s3msd.perturb.hide import add_noise

__all__ = ["add_noise"]
