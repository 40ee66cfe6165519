# Show its keys and defaults with: python -m trainer +strategy=localsgd --cfg job
localsgd: {}
