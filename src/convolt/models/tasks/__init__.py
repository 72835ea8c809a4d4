"""Has a kind of `Model` for each task, which prepares inputs and finishes results around any network."""
