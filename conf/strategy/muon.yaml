# Show its keys and defaults with: python -m trainer +strategy=muon --cfg job
muon: {}
