# Show its keys and defaults with: python -m trainer +strategy=pipeline --cfg job
pipeline: {}
