# Show its keys and defaults with: python -m trainer +strategy=clip --cfg job
clip: {}
