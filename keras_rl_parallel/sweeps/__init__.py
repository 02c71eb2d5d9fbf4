"""Many candidates, each trained by `fit` in a worker process, and then ranked."""
