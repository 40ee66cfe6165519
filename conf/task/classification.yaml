_target_: trainer.tasks.classification.Classification
labels: from_data
label_smoothing: 0.0  # in training only
