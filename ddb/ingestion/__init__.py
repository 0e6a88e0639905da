"""Read users' dataset directories, validate them and write prepared datasets."""
