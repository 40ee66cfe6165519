_target_: trainer.tasks.classification.Classification
labels: from_data
label_smoothing: 0.0  # in training only
multi_label: false  # true lets an input have any number of labels
