# Show its keys and defaults with: python -m trainer +strategy=lamb --cfg job
lamb: {}
