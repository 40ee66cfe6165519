# Show its keys and defaults with: python -m trainer +strategy=dgc --cfg job
dgc: {}
