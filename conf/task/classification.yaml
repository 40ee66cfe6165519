_target_: trainer.tasks.classification.Classification
labels: from_data
label_smoothing: 0.0  # in training only
multi_label: false  # true lets an input have any number of labels
mixup: 0.0  # for images: mixup's alpha, such as 0.8
cutmix: 0.0  # for images: cutmix's alpha, such as 1.0
