"""Holds the selectors of plain, transposed and deformable convolutions."""
