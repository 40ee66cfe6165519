# Show its keys and defaults with: python -m trainer +strategy=diloco --cfg job
diloco: {}
