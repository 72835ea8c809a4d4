"""Times the kernels that could run a layer, so that `convolt tune` can keep the quickest on this GPU."""
