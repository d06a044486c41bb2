"""I/O, hashing, images, devices and processes. Nothing here is specific to the method."""
