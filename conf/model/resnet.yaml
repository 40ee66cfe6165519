_target_: trainer.tasks.models.resnet.ResNet
num_classes: from_data
channels: from_data
image_size: from_data
depths: [2, 2, 2, 2]  # ResNet-18; [3, 4, 6, 3] is ResNet-34
width: 64
