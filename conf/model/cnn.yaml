_target_: trainer.tasks.models.cnn.CNN
num_classes: from_data
channels: from_data
image_size: from_data
widths: [32, 64, 64]
hidden: 128
dropout: 0.25
