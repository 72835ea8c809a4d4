"""`convolt tune`: times the kernels that could run a layer, to find the quickest on this GPU."""
