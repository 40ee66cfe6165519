# Pretrained weights need a lower learning rate than the default: see +experiment=image_finetune.
_target_: trainer.tasks.models.huggingface.image_classifier
name_or_path: ???  # such as facebook/dinov2-small, or a folder
processor: ${.name_or_path}  # its image processor, which the data applies; null gives pixels from 0 to 1
pretrained: true  # false takes only the architecture
config: {}  # changes to the model's config.json
dtype: null  # float32, bfloat16 or float16. null is float32, or the file's type for what lora freezes
labels: from_data
input_shape: from_data
