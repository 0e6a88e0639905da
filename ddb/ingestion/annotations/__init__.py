"""Parse and rasterize the labels that annotation tools save in place of a mask file."""
