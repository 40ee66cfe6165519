_target_: trainer.tasks.models.timm.classifier
name: ???  # such as resnet18.a1_in1k
pretrained: true
normalize: true  # the data gives pixels from 0 to 1, and the model normalizes them as in its pretraining
options: {}  # for timm.create_model, such as drop_path_rate
num_classes: from_data
channels: from_data
image_size: from_data
