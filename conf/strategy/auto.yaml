# Show its keys and defaults with: python -m trainer +strategy=auto --cfg job
auto: {}
