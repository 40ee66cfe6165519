# Show its keys and defaults with: python -m trainer +strategy=amp --cfg job
amp: {}
