# Show its keys and defaults with: python -m trainer +strategy=a_sync --cfg job
a_sync: {}
