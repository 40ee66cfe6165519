# Show its keys and defaults with: python -m trainer +strategy=tensor_parallel --cfg job
tensor_parallel: {}
