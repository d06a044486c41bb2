"""`python -m s3msd.gpu_check`: test a GPU machine with a random-weight model."""
