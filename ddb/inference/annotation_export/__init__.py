"""Write images and predicted masks in the formats of annotation tools."""
